"""How `foreach`, `while_loop` and `cond` feed their subgraphs."""

from __future__ import annotations

from mxamp.graph.ir import Node, integers


def subgraph_bindings(node: Node) -> list[list[int]]:
    """For each subgraph, the input of `node` that feeds each of its variables."""

    def numbers(key: str) -> list[int]:
        return integers(node.attrs[key])

    if node.op == "_foreach":
        places = numbers("in_data_locs") + numbers("in_state_locs") + numbers("remain_locs")
        return [sorted(range(len(places)), key=places.__getitem__)]
    if node.op == "_while_loop":
        return [numbers("cond_input_locs"), numbers("func_input_locs")]
    if node.op == "_cond":
        return [numbers(f"{part}_input_locs") for part in ("cond", "then", "else")]
    return []


def loop_variables(node: Node) -> list[int]:
    """The inputs of a loop that are its first states, in the order of its last states."""
    if node.op == "_foreach":
        first = len(integers(node.attrs["in_data_locs"]))
        return list(range(first, first + len(integers(node.attrs["in_state_locs"]))))
    return [subgraph_bindings(node)[1][place] for place in integers(node.attrs["func_var_locs"])]
