"""The rewards that a config names as `builtin:NAME`, in TRL's form."""

import functools
import importlib
import itertools
import re
import threading
import unicodedata
from collections.abc import Callable
from typing import Any

from rlhf.errors import UserError
from rlhf.rewards import gsm8k
from rlhf.rewards.answers import BadAnswer, final_answer, find_boxes, spellings, stated_answer
from rlhf.rewards.fluency import Fluency
from rlhf.rewards.gsm8k import completion_text
from rlhf.utils.plugins import require_package

LogExtra = Callable[[str, list[Any]], None]

_MATH_SECONDS = 5
# An escaped dollar is a currency sign, and opens no formula.
_DOLLAR = re.compile(r"(?<!\\)\$")
_WORD = re.compile(r"(?<![\\a-zA-Z])(?!and\b|or\b)[a-zA-Z]{2,}")
_MOST_WORDS = 6  # of an answer, as opposed to a solution
_PLAIN_CHARACTERS = {0xFF01 + n: 0x21 + n for n in range(94)} | {0xA0: 32, 0x2009: 32, 0x202F: 32}
# Plain ways to write a number, which LaTeX would read as a product.
_AS_LATEX = [
    (re.compile(r"^(-?[\d.]+)e([-+]?\d+)$"), r"\1E\2"),
    (re.compile(r"(?<=\d) (?=\d{3}\b)"), ""),
    (re.compile(r"(?<!\\)%"), r"\\%"),
    (re.compile(r"\*\*(\d+)"), r"^{\1}"),
    (re.compile(r"^(-?[\d.,]+) (?!pi\b)([a-z]{3,}(?: [a-z]+)*)$"), r"\1 \\text{ \2}"),
]


def exact_match(
    completions: list[Any], answer: list[Any], log_extra: LogExtra, ignore_case: bool = False
) -> list[bool]:
    """Tell whether each final answer is the row's, or one of a list, but for space at its ends."""

    def normalize(text: str) -> str:
        text = unicodedata.normalize("NFC", text.strip())
        return text.casefold() if ignore_case else text

    correct = []
    for completion, gold in zip(completions, answer, strict=True):
        accepted = spellings(gold)
        accepted += [text.rpartition("\n#### ")[2] for text in accepted]
        if isinstance(gold, bool):
            accepted.append(str(gold).lower())
        correct.append(normalize(final_answer(completion)) in map(normalize, accepted))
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
    completions: list[Any],
    answer: list[Any],
    log_extra: LogExtra,
    finished: list[bool] | None = None,
) -> list[bool]:
    """Tell whether each final answer equals the row's. One that is cut off must be in a box."""
    from math_verify import parse, verify

    seconds = _math_seconds()
    correct = []
    finished = finished or [True] * len(completions)
    for completion, gold, has_ended in zip(completions, answer, finished, strict=True):
        accepted = [_parse_truth(spelling) for spelling in spellings(gold)]
        text = final_answer(completion)
        text = _last_boxes(text) or (text if has_ended else "")
        given = parse(text, parsing_timeout=seconds) if text else []
        correct.append(any(verify(truth, given, timeout_seconds=seconds) for truth in accepted))
    log_extra("accuracy", correct)
    return correct


def _last_boxes(text: str) -> str:
    """Return the last box, with those that are listed beside it. Words between two revise one."""
    boxes = find_boxes(text)
    kept = boxes[-1:]
    for box, earlier in itertools.pairwise(reversed(boxes)):
        if _WORD.search(text, earlier.end, box.start):
            break
        kept.append(earlier)
    return ", ".join(rf"\boxed{{{box.content}}}" for box in reversed(kept))


@functools.lru_cache(maxsize=2**16)
def _parse_truth(spelling: str) -> list[Any]:
    from math_verify import parse

    formula = _last_boxes(spelling) if "####" not in spelling else ""
    if not formula:
        stated = _DOLLAR.sub("", stated_answer(spelling)).strip().removesuffix(".")
        stated = stated.translate(_PLAIN_CHARACTERS)
        if len(_WORD.findall(re.sub(r"\\[a-z]+\{[^{}]*\}", "", stated))) > _MOST_WORDS:
            raise BadAnswer(spelling, r"is a text that marks no result with \boxed{} or ####")
        if re.fullmatch(r"[\d.,]+-", stated):
            raise BadAnswer(spelling, "has its minus sign at the end")
        for pattern, replacement in _AS_LATEX:
            stated = pattern.sub(replacement, stated)
        formula = _last_boxes(rf"\boxed{{{stated}}}")
    truth = parse(formula, parsing_timeout=_math_seconds()) if formula else []
    if not truth:
        raise BadAnswer(spelling, "cannot be read as mathematics")
    return truth


def _math_seconds() -> Any:
    """The library's time limit is an alarm, which only the main thread can set."""
    return _MATH_SECONDS if threading.current_thread() is threading.main_thread() else None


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
    "fluency": lambda: Fluency,
}
# These are given each reply without its thought, and every row's answer is tried at the start.
ANSWER_CHECKS = (gsm8k.reward, gsm8k.brief_answer_reward, equivalent_math, exact_match)
