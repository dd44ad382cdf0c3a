"""Checking numeric answers, as in GSM8K."""

import re
from collections.abc import Callable
from fractions import Fraction
from typing import Any

from rlhf.errors import UserError

__all__ = ["brief_answer_reward", "is_correct", "reward"]

_MINUSES = str.maketrans(dict.fromkeys("\u2212\u2010\u2011\u2012\u2013\ufe63\uff0d", "-"))
_SEPARATOR = r"(?:,|\{,\}|,?\\[,!]|['\u2019\u00a0\u2009\u202f])"
_DIGITS = rf"(?:\d{{1,3}}(?:{_SEPARATOR}\d{{3}}(?!\d))+|\d+)"
# A minus counts only where it cannot be a subtraction, a range or a hyphen.
_NUMBER = re.compile(
    r"(?P<minus>(?<![\w)%])-(?:\\?[$€£¥₹*_])*)?"
    r"(?:\\[dt]?frac\{(?P<top>-?\d+)\}\{(?P<bottom>\d+)\}"
    rf"|(?P<value>{_DIGITS}(?:\.\d+)?|(?<![\w.])\.\d+)(?:/(?P<divisor>\d+))?)"
)
_SPACED = re.compile(r"(?<![\d.,])\d{1,3}(?: \d{3}(?!\d))+")
_MOST_DIGITS = 200


def is_correct(response: str, answer: str | int | float, strict: bool = False) -> bool:
    """Whether the response's final number equals `answer`, a number or a worked solution ending in `#### number`.

    Strict reads the number after the last `####`. Lenient falls back to the last `\\boxed{}`, then to the last number.
    """
    gold = (
        _final_number(_spaced_digits_joined(str(answer)))
        if isinstance(answer, str)
        else Fraction(str(answer))
    )
    return gold is not None and gold == (
        _marked_number(response) if strict else _final_number(response)
    )


def reward(
    completions: list[Any],
    answer: list[Any],
    log_extra: Callable[[str, list[bool]], None],
    format_credit: float = 0.0,
) -> list[float]:
    """1 for the right number after `####`, `format_credit` for a wrong one there, and 0 otherwise."""
    pairs = _pairs(completions, answer)
    right = [is_correct(text, gold, strict=True) for text, gold in pairs]
    formatted = [_marked_number(text) is not None for text, _ in pairs]
    log_extra("accuracy", right)
    log_extra("lenient_accuracy", [is_correct(text, gold) for text, gold in pairs])
    log_extra("format_rate", formatted)
    return [
        1.0 if is_right else format_credit * marked
        for is_right, marked in zip(right, formatted, strict=True)
    ]


def brief_answer_reward(
    completions: list[Any],
    answer: list[Any],
    finished: list[bool],
    log_extra: Callable[[str, list[bool]], None],
) -> list[float]:
    """0 if cut off, or the policy would learn to be cut off just after a lucky number; else 0.1, and 1 if right."""
    mentions = [is_correct(text, gold) for text, gold in _pairs(completions, answer)]
    right = [mentioned and ended for mentioned, ended in zip(mentions, finished, strict=True)]
    log_extra("accuracy", right)
    log_extra("lenient_accuracy", mentions)
    return [
        1.0 if is_right else 0.1 * ended for is_right, ended in zip(right, finished, strict=True)
    ]


def completion_text(completion: Any) -> str:
    """Of a completion as text or as messages."""
    return completion if isinstance(completion, str) else completion[-1]["content"]


def _pairs(completions: list[Any], answers: list[Any]) -> list[tuple[str, Any]]:
    for answer in answers:
        if _final_number(str(answer)) is None:
            raise UserError(
                f"The answer {answer!r} holds no number. Check data.answer_column, or set reward.function."
            )
    return list(zip(map(completion_text, completions), answers, strict=True))


def _final_number(text: str) -> Fraction | None:
    for found in (_marked_number(text), _boxed_number(text)):
        if found is not None:
            return found
    return next(reversed(_numbers(text)), None)


def _marked_number(text: str) -> Fraction | None:
    _, marker, rest = text.rpartition("####")
    line = rest.lstrip().partition("\n")[0]
    return next(iter(_numbers(_spaced_digits_joined(line))), None) if marker else None


def _boxed_number(text: str) -> Fraction | None:
    _, marker, rest = text.rpartition("\\boxed{")
    depth = 1
    for end, character in enumerate(rest if marker else ""):
        depth += (character == "{") - (character == "}")
        if depth == 0:
            return next(iter(_numbers(_spaced_digits_joined(rest[:end].rpartition("=")[2]))), None)
    return None


def _spaced_digits_joined(text: str) -> str:
    """Where one number is expected, 1 000 is a thousand; in running text it may be two numbers."""
    return _SPACED.sub(lambda match: match[0].replace(" ", ""), text)


def _numbers(text: str) -> list[Fraction]:
    numbers = []
    for match in _NUMBER.finditer(text.translate(_MINUSES)):
        top, bottom = (
            match["top"] or re.sub(_SEPARATOR, "", match["value"]),
            match["bottom"] or match["divisor"] or "1",
        )
        if len(top) + len(bottom) <= _MOST_DIGITS and int(bottom):
            numbers.append(Fraction(top) / int(bottom) * (-1 if match["minus"] else 1))
    return numbers
