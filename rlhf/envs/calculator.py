"""Exact arithmetic on a parsed expression. Nothing is executed, and every number's size is bounded."""

import ast
import operator
from collections.abc import Callable
from decimal import Context
from fractions import Fraction
from typing import Any

_MOST_CHARACTERS = 200
_MOST_BITS = 1024
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_SYNTAX = "write numbers without separators or units, brackets, and + - * / // % **"


def calculator(expression: str) -> str:
    """Evaluate an arithmetic expression.

    Args:
        expression: Numbers, brackets and + - * / // % **, such as (3 + 4) * 2.5
    """
    if len(str(expression)) > _MOST_CHARACTERS:
        raise ValueError(f"an expression may have at most {_MOST_CHARACTERS} characters")
    try:
        value = _value(ast.parse(str(expression).strip(), mode="eval").body)
    except SyntaxError:
        raise ValueError(_SYNTAX) from None
    except ZeroDivisionError:
        raise ValueError("division by zero") from None
    return (
        str(value)
        if value.denominator == 1
        else f"{Context(12).divide(value.numerator, value.denominator):f}"
    )


def _value(node: ast.expr) -> Fraction:
    match node:
        case ast.Constant(value=number) if type(number) in (int, float):
            value = Fraction(repr(number))
        case ast.UnaryOp(op=sign, operand=operand) if type(sign) in _OPERATORS:
            value = _OPERATORS[type(sign)](_value(operand))
        case ast.BinOp(left=left, op=operation, right=right) if type(operation) in _OPERATORS:
            a, b = _value(left), _value(right)
            if isinstance(operation, ast.Pow) and (b.denominator != 1 or abs(b) > _MOST_BITS):
                raise ValueError(f"an exponent must be a whole number of at most {_MOST_BITS}")
            value = Fraction(_OPERATORS[type(operation)](a, b))
        case _:
            raise ValueError(_SYNTAX)
    if max(value.numerator.bit_length(), value.denominator.bit_length()) > _MOST_BITS:
        raise ValueError("a number is too large")
    return value
