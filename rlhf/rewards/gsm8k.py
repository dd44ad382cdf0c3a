"""Checking numeric answers, as in GSM8K."""

import re
from collections.abc import Callable
from fractions import Fraction
from typing import Any

from rlhf.rewards.answers import BadAnswer, final_answer, find_boxes, spellings, stated_answer

__all__ = ["brief_answer_reward", "is_correct", "reward"]

_MINUSES = str.maketrans(dict.fromkeys("\u2212\u2010\u2011\u2012\u2013\ufe63\uff0d", "-"))
_SEPARATOR = r"(?:,|\{,\}|,?\\[,!]|['\u2019\u00a0\u2009\u202f])"
_DIGITS = rf"(?:\d{{1,3}}(?:{_SEPARATOR}\d{{3}}(?!\d))+|\d+)"
# A minus counts only where it cannot be a subtraction, a range or a hyphen.
_NUMBER = re.compile(
    r"(?P<minus>(?<![\w)%])-(?:\\?[$€£¥₹*_])*)?"
    r"(?:\\[dt]?frac\{(?P<top>-?\d+)\}\{(?P<bottom>\d+)\}"
    rf"|(?P<value>{_DIGITS}(?:\.\d+)?|(?<![\w.])\.\d+)"
    r"(?P<exponent>[eE][-+]?\d{1,2}(?!\d))?(?:/(?P<divisor>\d+))?)"
)
_SPACED = re.compile(r"(?<![\d.,])\d{1,3}(?: \d{3}(?!\d))+")
_MOST_DIGITS = 200
_UNFINISHED_NUMBER = "0123456789.,/ "
# With one of these, the digits of an answer are not its value.
_FORMULA = re.compile(r"sqrt|\\(?:pi|infty|log|ln|sin|cos|tan)\b|\d[ixyz]\b|[a-z]\^|[π√∞]|\d-\s*$")


def is_correct(response: str, answer: str | int | float, strict: bool = False) -> bool:
    r"""Tell whether the final number of a response equals the answer, by value.

    Args:
        response: The model's text. What stands between `<think>` tags is not read.
        answer: A number, or a worked solution that ends in `#### number`.
        strict: Read only the number after the last `####`. Otherwise the reading falls back to
            the last `\boxed{}`, and then to the last number.

    Returns:
        Whether both hold a number, and the two are equal.

    Examples:
        >>> is_correct("So she earns $1,000.00.", "#### 1000")
        True
        >>> is_correct("So she earns $1,000.00.", 1000, strict=True)
        False
    """
    if isinstance(answer, str):
        expected = _final_number(_join_spaced_digits(answer))
    else:
        expected = Fraction(str(answer))
    response = final_answer(response)
    given = _marked_number(response) if strict else _final_number(response)
    return expected is not None and expected == given


def reward(
    completions: list[Any],
    answer: list[Any],
    log_extra: Callable[[str, list[bool]], None],
    format_credit: float = 0.0,
    finished: list[bool] | None = None,
) -> list[float]:
    """Score each completion by the number after the last `####` that follows its thought.

    Args:
        completions: The responses, as text or as lists of messages.
        answer: The right answer of each.
        log_extra: Is given `accuracy`, `lenient_accuracy` and `format_rate`.
        format_credit: The score of a wrong number in the right place.
        finished: Whether each ended before the length limit. If not, a number at its very end may
            be the start of another, and does not count.

    Returns:
        For each completion, 1 for the right number, `format_credit` for a wrong one, or else 0.

    Examples:
        >>> reward(["#### 18", "#### 3", "18"], [18, 18, 18], lambda *_: None, format_credit=0.1)
        [1.0, 0.1, 0.0]
    """
    correct, lenient, formatted = [], [], []
    finished = finished or [True] * len(completions)
    for completion, gold, has_ended in zip(completions, answer, finished, strict=True):
        accepted = _accepted_numbers(gold)
        text = final_answer(completion)
        given = _marked_number(text if has_ended else text.rstrip(_UNFINISHED_NUMBER))
        correct.append(given in accepted)
        lenient.append(_final_number(text) in accepted)
        formatted.append(given is not None)
    log_extra("accuracy", correct)
    log_extra("lenient_accuracy", lenient)
    log_extra("format_rate", formatted)
    return _scores(correct, formatted, partial_credit=float(format_credit))


def brief_answer_reward(
    completions: list[Any],
    answer: list[Any],
    finished: list[bool],
    log_extra: Callable[[str, list[bool]], None],
) -> list[float]:
    """Score each completion by its last number, but only if it has ended.

    If a response that was cut off could score, the policy would learn to be cut off just after a
    lucky number.

    Args:
        completions: The responses, as text or as lists of messages.
        answer: The right answer of each.
        finished: Whether each ended before the length limit.
        log_extra: Is given `accuracy` and `lenient_accuracy`.

    Returns:
        For each completion, 0 if it was cut off, 1 if it is right, or else 0.1.

    Examples:
        >>> brief_answer_reward(["4", "5", "4"], [4, 4, 4], [True, True, False], lambda *_: None)
        [1.0, 0.1, 0.0]
    """
    lenient = [
        _final_number(final_answer(completion)) in _accepted_numbers(gold)
        for completion, gold in zip(completions, answer, strict=True)
    ]
    correct = [is_right and ended for is_right, ended in zip(lenient, finished, strict=True)]
    log_extra("accuracy", correct)
    log_extra("lenient_accuracy", lenient)
    return _scores(correct, finished, partial_credit=0.1)


def completion_text(completion: Any) -> str:
    """Get the text of a completion, in either of the forms that a reward is given.

    Args:
        completion: A text, or a list of messages.

    Returns:
        The text itself, or that of the last message.

    Examples:
        >>> completion_text([{"role": "assistant", "content": "42"}])
        '42'
    """
    return completion if isinstance(completion, str) else completion[-1]["content"]


def _scores(correct: list[bool], earns_credit: list[bool], partial_credit: float) -> list[float]:
    scores = []
    for is_right, has_earned_credit in zip(correct, earns_credit, strict=True):
        if is_right:
            scores.append(1.0)
        elif has_earned_credit:
            scores.append(partial_credit)
        else:
            scores.append(0.0)
    return scores


def _accepted_numbers(answer: Any) -> list[Fraction]:
    accepted = []
    for spelling in spellings(answer):
        stated = stated_answer(spelling).rpartition("=")[2]
        numbers = _numbers(_join_spaced_digits(stated))
        if len(numbers) != 1 or _FORMULA.search(stated):
            raise BadAnswer(answer, "is not one number, nor a solution that ends in `#### number`")
        accepted += numbers
    return accepted


def _final_number(text: str) -> Fraction | None:
    for number in (_marked_number(text), _boxed_number(text)):
        if number is not None:
            return number
    numbers = _numbers(text)
    return numbers[-1] if numbers else None


def _marked_number(text: str) -> Fraction | None:
    _, marker, rest = text.rpartition("####")
    if not marker:
        return None
    return _first_number(rest.lstrip().partition("\n")[0])


def _boxed_number(text: str) -> Fraction | None:
    boxes = find_boxes(text)
    return _first_number(boxes[-1].content.rpartition("=")[2]) if boxes else None


def _first_number(text: str) -> Fraction | None:
    numbers = _numbers(_join_spaced_digits(text))
    return numbers[0] if numbers else None


def _join_spaced_digits(text: str) -> str:
    """Where one number is expected, 1 000 is a thousand. In running text it may be two numbers."""
    return _SPACED.sub(lambda match: match[0].replace(" ", ""), text)


def _numbers(text: str) -> list[Fraction]:
    numbers = []
    for match in _NUMBER.finditer(text.translate(_MINUSES)):
        numerator = match["top"] or re.sub(_SEPARATOR, "", match["value"])
        denominator = match["bottom"] or match["divisor"] or "1"
        if len(numerator) + len(denominator) > _MOST_DIGITS or int(denominator) == 0:
            continue
        value = Fraction(numerator + (match["exponent"] or "")) / int(denominator)
        numbers.append(-value if match["minus"] else value)
    return numbers
