"""Sizes as JAX writes them, such as `floordiv(time - 1, 2) + 1`, and their values."""

import ast
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

_OPERATORS = {ast.Add: "add", ast.Sub: "subtract", ast.Mult: "multiply", ast.Pow: "power"}
_FUNCTIONS = {"floordiv": "floor_divide", "mod": "mod", "max": "maximum", "min": "minimum"}


def _in_numpy(name: str, a: Any, b: Any) -> Any:
    return getattr(np, name)(a, b)


def evaluate(
    size: object, axes: Mapping[str, Any], apply: Callable[[str, Any, Any], Any] = _in_numpy
) -> Any:
    """`size`, given the value of each free axis. `apply` computes NumPy's function of that name."""

    def value(node: ast.expr) -> Any:
        match node:
            case ast.Constant(int(number)):
                return number
            case ast.Name(name):
                return axes[name]
            case ast.UnaryOp(ast.USub(), operand):
                return apply("subtract", 0, value(operand))
            case ast.BinOp(a, operator, b):
                return apply(_OPERATORS[type(operator)], value(a), value(b))
            case ast.Call(ast.Name(name), [a, b]):
                return apply(_FUNCTIONS[name], value(a), value(b))
        raise ValueError(f"cannot read the size {size}")

    return value(_parse(size))


def names_in(size: object) -> set[str]:
    names = {node.id for node in ast.walk(_parse(size)) if isinstance(node, ast.Name)}
    return names - _FUNCTIONS.keys()


def _parse(size: object) -> ast.expr:
    return ast.parse(str(size).replace("^", "**").strip(), mode="eval").body
