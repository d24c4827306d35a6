"""The judge is sharp enough, and the committed seeds reach all that the generator can make."""

import pytest
from programs import judge, model
from programs.generator import FEEDS, FORMS, Program, generate
from programs.model import Part
from programs.running import run
from programs.test_programs import QUICK, WIDE
from programs.vocabulary import ROWS, STEPS


@pytest.mark.parametrize(
    ("precision", "step"),
    # Equal terms are the hardest to miss one of: that is 5% of the sum, and 22% of unrelated ones.
    [(judge.FLOAT32, "relu"), (judge.FLOAT32, "two_layers"), (judge.BFLOAT16, "linear")],
)
def test_a_gradient_that_lost_one_term_of_twenty_is_named(precision, step, monkeypatch):
    parts = Part("linear"), Part(step, "branches", 20)
    program = Program(0, ROWS, (64, 32), parts, "calls", has_input_gradient=False)
    branches = model.WIRINGS["branches"]

    def losing_a_term(F, use, x, count):
        return branches(F, lambda y, i: use(y if i else F.BlockGrad(y), i), x, count)

    with monkeypatch.context() as patch:
        patch.setitem(model.WIRINGS, "branches", losing_a_term)
        records = run(program)
    faults = judge.faults(program, records[:1], precision)
    assert [line.split()[3] for line in faults] == ["part0_0_1_weight", "part0_0_2_bias"]


def test_the_seeds_reach_every_choice():
    assert {generate(seed).form for seed in QUICK} == set(FORMS)
    programs = [generate(seed) for seed in WIDE]
    parts = [part for program in programs for part in program.parts]
    assert {program.feed for program in programs} == set(FEEDS)
    assert {part.step for part in parts} == set(STEPS)
    assert {part.wiring for part in parts} == set(model.WIRINGS)
    assert {part.frozen for part in parts} == set(model.FREEZINGS)
    assert max(part.uses for part in parts) == 20
