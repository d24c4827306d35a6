"""The examples, and every Python sample of the README and docs/."""

import re

import pytest
from support import ROOT, run_python

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
SAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [p for p in PAGES if SAMPLE.search(p.read_text("utf-8"))], ids=lambda p: p.name
)
def test_the_samples_of_a_page_run_in_order(page, tmp_path):
    (tmp_path / "samples.py").write_text(
        "\n".join(SAMPLE.findall(page.read_text("utf-8"))), "utf-8"
    )
    result = run_python("samples.py", cwd=tmp_path)
    assert result.returncode == 0, result.stderr


def anchors(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.MULTILINE | re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


def figures(script, *arguments, pattern=r"([\d.]+)%"):
    result = run_python(ROOT / "example" / script, *arguments)
    assert result.returncode == 0, result.stderr
    return [float(figure) for figure in re.findall(pattern, result.stdout)]


@pytest.mark.slow
def test_the_demo_reaches_97_percent_in_both_precisions(tmp_path):
    plain, mixed = figures("demo.py", "--epochs", 8, "--plot", tmp_path / "plot.png")
    assert min(plain, mixed) >= 97 and abs(plain - mixed) <= 1
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_a_model_needs_both_loss_scaling_and_master_weights():
    no_scaling, no_masters, both = figures("why_both.py")
    assert max(no_scaling, no_masters) < 30 and both > 80


@pytest.mark.slow
def test_the_language_model_ends_within_one_percent_of_float32():
    plain, *low = figures("language_model.py", "--steps", 100, pattern=r"([\d.]+) bits")
    assert plain < 4.3 and low == pytest.approx([plain] * 2, rel=0.01)


@pytest.mark.slow
def test_module_fit_ends_within_one_percent_of_float32():
    plain, mixed = figures("module_fit.py")
    assert plain > 95 and mixed == pytest.approx(plain, rel=0.01)


@pytest.mark.slow
def test_the_distributed_example_ends_alike_on_both_workers():
    first, second = figures("distributed.py")
    assert first == second > 90
