"""Exact arithmetic on a parsed expression. Nothing is executed, and numbers are bounded in size.

The docstring of `calculator` is part of the policy's prompt, so it says no more than that needs.
The function returns the value as text, and raises a `ValueError` that says what is wrong.

Examples:
    >>> calculator("0.1 + 0.2")
    '0.3'
"""

import ast
import operator
from collections.abc import Callable
from decimal import Context
from fractions import Fraction
from typing import Any

_MOST_CHARACTERS = 200
_MOST_BITS = 1024
_DIGITS_SHOWN = 12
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
    if value.denominator == 1:
        return str(value)
    return f"{Context(_DIGITS_SHOWN).divide(value.numerator, value.denominator):f}"


def _value(node: ast.expr) -> Fraction:
    match node:
        case ast.Constant(value=number) if type(number) in (int, float):
            value = Fraction(repr(number))
        case ast.UnaryOp(op=sign, operand=operand) if type(sign) in _OPERATORS:
            value = _OPERATORS[type(sign)](_value(operand))
        case ast.BinOp(left=left, op=operation, right=right) if type(operation) in _OPERATORS:
            first = _value(left)
            second = _value(right)
            is_small_integer = second.denominator == 1 and abs(second) <= _MOST_BITS
            if isinstance(operation, ast.Pow) and not is_small_integer:
                raise ValueError(f"an exponent must be a whole number of at most {_MOST_BITS}")
            value = Fraction(_OPERATORS[type(operation)](first, second))
        case _:
            raise ValueError(_SYNTAX)
    if max(value.numerator.bit_length(), value.denominator.bit_length()) > _MOST_BITS:
        raise ValueError("a number is too large")
    return value
