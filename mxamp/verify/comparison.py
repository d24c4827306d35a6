"""Running a converted model beside the original, and measuring how far its outputs moved."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Callable, TypedDict

from mxamp._mxnet import NDArray, mx
from mxamp._util.messages import mxnet_cause, some
from mxamp.checkpoint.labels import without_loss_layers
from mxamp.compiler import table
from mxamp.compiler.replay import emulated
from mxamp.convert.inference.plan import is_plannable
from mxamp.errors import AmpError
from mxamp.graph.ir import Entry, Graph, Node
from mxamp.graph.randomness import has_draws
from mxamp.graph.running import Program, from_numpy, shapes_of, to_numpy
from mxamp.verify import selections
from mxamp.verify.bfloat16_scope import Arrays, folded_in_bfloat16_scope, in_bfloat16_scope
from mxamp.verify.distances import Pair, changed_pick_error, relative_l2, worst_sample_error
from mxamp.verify.measuring import run_once
from mxamp.verify.repeatable import draws_in_control_flow, repeatable
from mxamp.verify.samples import Samples

import numpy

Runs = list[list[numpy.ndarray]]  # for each batch, each head's value
Batches = Sequence[Mapping[str, NDArray]]
Runner = Callable[[Batches], Runs]  # a model in another runtime
_Form = Callable[[Graph, Arrays, Arrays], Graph]  # what a CPU runs for a graph, weights and inputs

_SOFTMAXES = ("softmax", "log_softmax", "SoftmaxActivation", "SoftmaxOutput")
_SCORERS = (*_SOFTMAXES, "FullyConnected", "Convolution", "Pooling", "sigmoid", "dot")
_TABLE_SIZES = {"Embedding": "input_dim", "one_hot": "depth"}
_LOW_AGREEMENT = 0.9


class OutputResult(TypedDict):
    """How far one output moved."""

    name: str
    shape: list[int]
    error: float  # what the tolerance applies to: that of the worst sample
    relative_l2: float  # over all samples together
    top1_agreement: float | None
    selected_by: list[str]
    selection_agreement: float | None
    is_random: bool  # then the errors are those with the original's draws


class Comparison:
    """Holds the original's outputs on the samples. With `training`, all runs are in train mode.

    With `for_scope`, a converted model also runs as in a bfloat16 scope, and its worst run counts.
    """

    def __init__(self, samples: Samples, training: bool = False, for_scope: bool = False) -> None:
        self._training = training
        self._batches, model = samples.batches, samples.model
        inputs = [[to_numpy(batch[name]) for batch in self._batches] for name in model.inputs]
        self._are_copies = all(map(_has_equal_rows, inputs))
        self._is_input_constant = all(map(_has_one_value, inputs))
        self._heads = model.graph.heads
        self._names = model.graph.to_symbol().list_outputs()
        original = without_loss_layers(model.as_saved) if model.as_saved else model.inference_graph
        self._forms: list[_Form] = [_as_written, in_bfloat16_scope] if for_scope else [_as_written]
        has_norms = any(node.op == "BatchNorm" for node in original.nodes)
        if for_scope and has_norms and not training and is_plannable(original):
            self._forms.append(folded_in_bfloat16_scope)
        graph, self._cuts = selections.cut(original, detach=False)
        # Token ids are read where they are looked up, since a graph may slice or shift its input.
        lookups = [node for node in graph.nodes if node.op in _TABLE_SIZES]
        self._lookups = dict(enumerate(lookups, len(graph.heads)))
        ids = [Entry(Node("_copy", f"{node.name}_ids", {}, node.inputs[:1])) for node in lookups]
        whole = Graph([*graph.heads, *ids], graph.attrs)
        self._original = self._run(_as_written, whole, model.params, which="original")
        for number, name in enumerate(self._names):
            values = [run[number] for run in self._original if run[number].size]
            if values and not any(numpy.isfinite(each).any() for each in values):
                raise AmpError(
                    f"the original model's output {name!r} is NaN or infinite on this data, "
                    "so there is nothing to compare with; check the weights and the preprocessing"
                )
        self._steadied = draws_in_control_flow(original)
        upstream = [self._upstream(head) for head in original.heads]
        self._cuts_before = [[x for x in self._cuts if x.node in nodes] for nodes in upstream]
        self._is_random = [
            any(each.is_draw for each in cuts) or not nodes.isdisjoint(self._steadied)
            for cuts, nodes in zip(self._cuts_before, upstream)
        ]

    def draws(self) -> list[tuple[Node, list[numpy.ndarray]]]:
        """The first random operator of each kind, and its inputs in the original's first batch."""
        kinds: dict[str, tuple[Node, list[numpy.ndarray]]] = {}
        for node, places, *_ in (each for each in self._cuts if each.is_draw):
            inputs = [self._original[0][place] for place in places]
            kinds.setdefault(repr((node.op, node.attrs, [x.shape for x in inputs])), (node, inputs))
        return list(kinds.values())

    def worst_error(self, graph: Graph, params: Mapping[str, NDArray]) -> float:
        return max(self._errors(self._run_on_choices(graph, params)[1]))

    def outputs(self, graph: Graph, params: Mapping[str, NDArray]) -> list[OutputResult]:
        """The report's entry for each output."""
        form, guided = self._run_on_choices(graph, params)
        free = self._run(form, without_loss_layers(graph), params) if self._cuts else guided
        return self._results(guided, free)

    def outputs_in(self, whole: Runner, probe: Runner, tolerance: float) -> list[OutputResult]:
        """The same for another runtime. `probe` runs its model as `selections.cut` cuts it.

        There the selections are not MXNet's own, so each is repeated here on the same input.
        """
        free = whole(self._batches)
        guided = probe(self.with_choices()) if self._cuts or self._steadied else free
        results = self._results(guided, free)
        picking = (each for each in self._cuts if not each.is_draw)
        faults = {each.node: selections.fault(each, guided, tolerance) for each in picking}
        for number, (result, cuts) in enumerate(zip(results, self._cuts_before)):
            errors = [faults.get(each.node, 0.0) for each in cuts]
            if not cuts and not result["is_random"]:
                errors.append(self._output_error(free, number))
            if any(not _is_same_kind(*pair) for pair in self._pairs(free, number)):
                errors.append(math.inf)
            result["error"] = max([result["error"], *errors])
        return results

    def _results(self, guided: Runs, free: Runs) -> list[OutputResult]:
        results: list[OutputResult] = []
        for number, error in enumerate(self._errors(guided)):
            picking = [each for each in self._cuts_before[number] if not each.is_draw]
            runs = guided if self._is_random[number] else free
            results.append(
                {
                    "name": self._names[number],
                    "shape": list(self._original[0][number].shape),
                    "error": error,
                    "relative_l2": relative_l2(self._pairs(runs, number)),
                    "top1_agreement": None if picking else self._top1(runs, number),
                    "selected_by": [each.node.name for each in picking],
                    "selection_agreement": self._agreement(guided, picking),
                    "is_random": self._is_random[number],
                }
            )
        return results

    def lack_of_evidence(self) -> str | None:
        """Why agreement on these samples proves nothing, if that is so."""
        if self._is_input_constant:
            return "each input holds one value throughout"
        outputs = [[run[number] for run in self._original] for number in range(len(self._names))]
        if all(_has_one_value(each) and sum(x.size for x in each) > 1 for each in outputs):
            return "the original's outputs are constant on them"
        if self._are_copies or all(map(_has_equal_rows, outputs)):
            return "the original gives the same output for each of them"
        return None

    def notes(self, outputs: Sequence[OutputResult]) -> list[str]:
        """What the errors in `outputs` do not show."""
        constant = [
            f"The original's output {name!r} is constant on this data, which is weak evidence."
            for number, name in enumerate(self._names)
            if all(_is_constant(run[number]) for run in self._original)
        ]
        disagreeing = [
            f"Only {share:.1%} of the picks in {each['name']!r} agree with the original's. That "
            "does not decide the verdict, since near ties change places; check it on real data."
            for each in outputs
            if (share := each["selection_agreement"]) is not None and share < _LOW_AGREEMENT
        ]
        steadied = [
            f"The draws inside {some(node.name for node in self._steadied)} were not compared: in "
            "the check, each gave the sum of its parameters."
        ] * bool(self._steadied)
        return constant + disagreeing + steadied + self._token_notes()

    def _token_notes(self) -> list[str]:
        """MXNet clips or truncates a bad id in silence, so both models agree on nonsense."""
        faults: dict[str, dict[str, None]] = {}
        for place, node in self._lookups.items():
            size = int(node.attrs[_TABLE_SIZES[node.op]])
            for ids in (run[place] for run in self._original):
                if ((ids < 0) | (ids >= size)).any():
                    faults.setdefault(f"outside 0 to {size - 1}", {})[node.name] = None
                if (ids != numpy.rint(ids)).any():
                    faults.setdefault("not whole numbers", {})[node.name] = None
        return [
            f"Some token ids for {some(names)} are {fault}, which is weak evidence; check the data."
            for fault, names in faults.items()
        ]

    def _run_on_choices(self, graph: Graph, params: Mapping[str, NDArray]) -> tuple[_Form, Runs]:
        """The form that is furthest off, and its runs."""
        graph, _ = selections.cut(without_loss_layers(graph), detach=True)
        batches = self.with_choices()
        runs = [(form, self._run(form, graph, params, batches)) for form in self._forms]
        return max(runs, key=lambda each: max(self._errors(each[1]))) if runs[1:] else runs[0]

    def with_choices(self) -> Batches:
        """The samples, each with what the original selected."""
        places = {name: place for each in self._cuts for name, place in each.outputs.items()}
        return [
            {**batch, **{name: from_numpy(run[i]) for name, i in places.items()}}
            for batch, run in zip(self._batches, self._original)
        ]

    def _run(
        self,
        form: _Form,
        graph: Graph,
        params: Mapping[str, NDArray],
        batches: Batches = (),
        which: str = "converted",
    ) -> Runs:
        batches = batches or self._batches
        draws = has_draws(graph, self._training)
        runs = []
        try:
            program = Program(repeatable(form(graph, params, batches[0])))
            for number, batch in enumerate(batches):
                if draws:  # both models must draw the same numbers
                    mx.random.seed(number)
                runs.append(run_once(program, graph, {**params, **batch}, self._training))
        except mx.MXNetError as error:
            raise AmpError(f"MXNet cannot run the {which} model: {mxnet_cause(error)}") from error
        return runs

    def _upstream(self, head: Entry) -> set[Node]:
        return set(Graph([head]).nodes) if self._cuts or self._steadied else set()

    def _errors(self, runs: Runs) -> list[float]:
        before = {each.node: self._error_before(runs, each) for each in self._cuts}
        return [
            max([self._output_error(runs, number), *(before[each.node] for each in cuts)])
            for number, cuts in enumerate(self._cuts_before)
        ]

    def _output_error(self, runs: Runs, place: int) -> float:
        pairs = self._pairs(runs, place)
        axis = _class_axis(self._heads[place].node, pairs[0][0].shape)
        return max(self._distance(pairs), 0.0 if axis is None else changed_pick_error(pairs, axis))

    def _error_before(self, runs: Runs, cut: selections.Cut) -> float:
        inputs = [self._pairs(runs, place) for place in cut.inputs]
        errors, node = list(map(self._distance, inputs)), cut.node
        if node.op == "_contrib_box_nms" and math.isfinite(errors[0]):
            # Large coordinates must hide no error in the scores beside them.
            tables = [_by_sample(pair, batch) for pair, batch in zip(inputs[0], self._batches)]
            for column in range(tables[0][0].shape[-1]):
                errors.append(self._distance([(a[..., column], b[..., column]) for a, b in tables]))
        if node.op.endswith(("argmax", "argmin")) and node.attrs.get("axis", "None") != "None":
            sign = 1 if node.op.endswith("max") else -1
            scores = [(sign * a, sign * b) for a, b in inputs[0]]
            errors.append(changed_pick_error(scores, int(node.attrs["axis"])))
        return max(errors, default=0.0)

    def _pairs(self, runs: Runs, place: int) -> list[Pair]:
        return [(a[place], b[place]) for a, b in zip(self._original, runs)]

    def _distance(self, pairs: Sequence[Pair]) -> float:
        """A sequence model may have its samples on the second axis, as its input has."""
        shape = pairs[0][0].shape
        may_be_time_major = len(shape) == 3 and any(
            x.shape[:2] == shape[:2] for x in self._batches[0].values()
        )
        axes = range(1 + may_be_time_major)
        return max(worst_sample_error(pairs, axis, self._are_copies) for axis in axes)

    def _top1(self, runs: Runs, place: int) -> float | None:
        pairs = self._pairs(runs, place)
        axis = _class_axis(self._heads[place].node, pairs[0][0].shape)
        if axis is None:
            return None
        if any(a.shape != b.shape for a, b in pairs):
            return 0.0
        same = [(a.argmax(axis) == b.argmax(axis)) & ~numpy.isnan(b).any(axis) for a, b in pairs]
        return float(numpy.concatenate([each.reshape(-1) for each in same]).mean())

    def _agreement(self, runs: Runs, cuts: list[selections.Cut]) -> float | None:
        """Of the last selection, which is the one that the user sees."""
        if not cuts or (place := cuts[-1].picks) is None:
            return None
        counts = [
            selections.agreement(cuts[-1].node, a[place], b[place])
            for a, b in zip(self._original, runs)
        ]
        found, total = map(sum, zip(*counts))
        return found / total if total else None


def _as_written(graph: Graph, params: Arrays, inputs: Arrays) -> Graph:
    return emulated(graph, params, shapes_of(inputs))


def _class_axis(node: Node, shape: tuple[int, ...]) -> int | None:
    """The axis along which an output holds class scores, if it looks like it does."""
    last = node
    while node.op in ("Flatten", "Reshape", "_copy", "BlockGrad", "Cast", "amp_cast", "squeeze"):
        node = node.inputs[0].node
    if len(shape) < 2 or 0 in shape:
        return None
    if math.prod(shape[2:]) == 1:
        is_logit = node.op == "Activation" and node.inputs[0].node.op in table.PRODUCTS
        axis = 1 if node.op in _SCORERS or is_logit else None
    elif node is last and node.op in _SOFTMAXES:
        by_channel = node.is_set("multi_output") or "mode" in node.attrs
        axis = 1 if by_channel else int(node.attrs.get("axis", -1))
    else:
        axis = None
    return axis if axis is not None and shape[axis] > 1 else None


def _by_sample(boxes: Pair, batch: Mapping[str, NDArray]) -> Pair:
    """As (sample, box, column). An R-CNN has a table for each class of each picture."""
    original, other = boxes
    samples = math.gcd(len(original), len(next(iter(batch.values()))))
    shape = (samples, -1, original.shape[-1])
    return original.reshape(shape), other.reshape(shape)


def _is_same_kind(original: numpy.ndarray, other: numpy.ndarray) -> bool:
    """All that can be asked of a run that made its own choices and draws."""
    is_finite = numpy.isfinite(other).all() or not numpy.isfinite(original).all()
    return original.shape == other.shape and bool(is_finite)


def _is_constant(values: numpy.ndarray) -> bool:
    return values.size > 1 and bool((values == values.flat[0]).all())


def _has_one_value(batches: Sequence[numpy.ndarray]) -> bool:
    values = [each for each in batches if each.size]
    return all((each == values[0].flat[0]).all() for each in values)


def _has_equal_rows(batches: Sequence[numpy.ndarray]) -> bool:
    rows = [row for each in batches for row in numpy.atleast_1d(each)]
    return len(rows) > 1 and all(numpy.array_equal(row, rows[0]) for row in rows)
