"""Laying out one line of source: no idle brackets, and breaks where it is too long."""

from __future__ import annotations

import ast

WIDTH = 88
_INDENT = "    "
_OPERATORS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.MatMult: "@"}


def laid_out(start: str, expression: str, depth: int = 2) -> list[str]:
    """The lines of a statement that begins with `start`, such as "x = "."""
    indent, tree = _INDENT * depth, ast.parse(expression, mode="eval").body
    if len(indent + start) > WIDTH - 24 and "," in start:  # many targets
        targets = _lines(ast.parse(f"({start[:-3]},)", mode="eval").body, indent, "", "", True)
        return [*targets[:-1], *_lines(tree, indent, ") = ", "")]
    return _lines(tree, indent, start, "")


def _text(node: ast.AST) -> str:
    return ast.unparse(node).replace("'", '"')  # no string here holds a quotation mark


def _lines(node: ast.AST, indent: str, start: str, end: str, breaks: bool = False) -> list[str]:
    line = f"{indent}{start}{_text(node)}{end}"
    if len(line) <= WIDTH and not breaks:
        return [line]
    inner = indent + _INDENT
    if isinstance(node, ast.keyword):
        return _lines(node.value, indent, f"{start}{node.arg}=", end)
    if isinstance(node, ast.Call):
        empty = _text(ast.Call(node.func, [], []))[:-1]
        if isinstance(node.func, ast.Attribute) and len(indent + start + empty) > WIDTH:
            ending = _text(ast.Call(ast.Name(node.func.attr), node.args, node.keywords))
            owner = _lines(node.func.value, inner, "", "")
            return [f"{indent}{start}(", *owner, f"{indent}).{ending}{end}"]
        items: list[ast.AST] = [*node.args, *node.keywords]
        opening, closing = empty, ")"
    elif isinstance(node, (ast.List, ast.Tuple)):
        items = [*node.elts]
        opening, closing = "[]" if isinstance(node, ast.List) else "()"
    elif isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
        left = _operand(node.left, inner, "")
        right = _operand(node.right, inner, f"{_OPERATORS[type(node.op)]} ")
        return [f"{indent}{start}(", *left, *right, f"{indent}){end}"]
    else:
        return [f"{indent}{start}(", f"{inner}{_text(node)}", f"{indent}){end}"]
    together = inner + ", ".join(map(_text, items))
    if isinstance(node, ast.Call) and len(together) <= WIDTH:
        middle = [together] if items else []
    else:
        middle = [each for item in items for each in _lines(item, inner, "", ",")]
    return [f"{indent}{start}{opening}", *middle, f"{indent}{closing}{end}"]


def _operand(node: ast.AST, indent: str, start: str) -> list[str]:
    if isinstance(node, (ast.BinOp, ast.Compare)):
        return _lines(node, indent, f"{start}(", ")")
    return _lines(node, indent, start, "")
