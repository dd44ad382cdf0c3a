"""The rewards that a config names as `builtin:NAME`, in TRL's form."""

import importlib
import re
import threading
from collections.abc import Callable
from typing import Any

from rlhf.errors import UserError
from rlhf.rewards import gsm8k
from rlhf.rewards.gsm8k import completion_text
from rlhf.utils.plugins import require_package

LogExtra = Callable[[str, list[Any]], None]

_MATH_SECONDS = 5
# An escaped dollar is a currency sign, and opens no formula.
_MATH_DELIMITER = re.compile(r"(?<!\\)\$|\\boxed")


def exact_match(
    completions: list[Any], answer: list[Any], log_extra: LogExtra, ignore_case: bool = False
) -> list[bool]:
    """Tell whether each response is its answer, or one of a list, apart from space at its ends."""

    def normalize(text: Any) -> str:
        stripped = str(text).strip()
        return stripped.casefold() if ignore_case else stripped

    correct = []
    for completion, gold in zip(completions, answer, strict=True):
        accepted = gold if isinstance(gold, list) else [gold]
        correct.append(normalize(completion_text(completion)) in map(normalize, accepted))
    log_extra("accuracy", correct)
    return correct


def regex(completions: list[Any], pattern: str, log_extra: LogExtra) -> list[bool]:
    """Tell whether the pattern occurs in each response. A dot matches a line break too."""
    try:
        compiled = re.compile(str(pattern), re.DOTALL)
    except re.error as error:
        raise UserError(
            f"The reward's pattern {pattern!r} is not a regular expression: {error}."
        ) from error
    matches = [bool(compiled.search(completion_text(completion))) for completion in completions]
    log_extra("format_rate", matches)
    return matches


def length(completion_ids: list[list[int]], target: int = 0) -> list[int]:
    """Score each response with minus its distance from `target`, in tokens."""
    return [-abs(len(ids) - target) for ids in completion_ids]


def equivalent_math(
    completions: list[Any], answer: list[Any], log_extra: LogExtra
) -> list[bool | None]:
    """Tell whether each response equals its answer, or give None if the answer cannot be parsed."""
    from math_verify import parse, verify

    # The library's time limit is an alarm, which only the main thread can set.
    in_main_thread = threading.current_thread() is threading.main_thread()
    seconds: Any = _MATH_SECONDS if in_main_thread else None
    correct: list[bool | None] = []
    for completion, gold in zip(completions, map(str, answer), strict=True):
        formula = gold if _MATH_DELIMITER.search(gold) else f"${gold}$"
        expected = parse(formula, parsing_timeout=seconds)
        if not expected:
            correct.append(None)
            continue
        given = parse(completion_text(completion), parsing_timeout=seconds)
        correct.append(verify(expected, given, timeout_seconds=seconds))
    log_extra("accuracy", correct)
    return correct


def _load_math() -> Callable[..., Any]:
    require_package("math-verify", "reward.function=builtin:math")
    importlib.import_module("math_verify")  # now, so that it is not charged to the first call
    return equivalent_math


BUILT_IN: dict[str, Callable[[], Callable[..., Any]]] = {
    "gsm8k": lambda: gsm8k.reward,
    "math": _load_math,
    "exact_match": lambda: exact_match,
    "regex": lambda: regex,
    "length": lambda: length,
}
