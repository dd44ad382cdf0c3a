"""The rewards that a config names as `builtin:NAME`, in TRL's form."""

import re
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from rlhf.errors import UserError
from rlhf.rewards import gsm8k
from rlhf.rewards.gsm8k import completion_text
from rlhf.utils.plugins import require_package

Log = Callable[[str, list[bool]], None]


def exact_match(
    completions: list[Any], answer: list[Any], log_extra: Log, ignore_case: bool = False
) -> list[bool]:
    """Whether the response is the answer, or one of a list of answers, apart from space at its ends."""

    def plain(text: Any) -> str:
        return str(text).strip().casefold() if ignore_case else str(text).strip()

    right = [
        plain(completion_text(completion)) in map(plain, gold if isinstance(gold, list) else [gold])
        for completion, gold in zip(completions, answer, strict=True)
    ]
    log_extra("accuracy", right)
    return right


def regex(completions: list[Any], pattern: str, log_extra: Log) -> list[bool]:
    """Whether the pattern occurs in the response. A dot matches a line break too."""
    try:
        compiled = re.compile(str(pattern), re.DOTALL)
    except re.error as error:
        raise UserError(
            f"The reward's pattern {pattern!r} is not a regular expression: {error}."
        ) from error
    found = [compiled.search(completion_text(completion)) is not None for completion in completions]
    log_extra("format_rate", found)
    return found


def length(completion_ids: list[list[int]], target: int = 0) -> list[int]:
    """Minus the distance from `target`, in tokens."""
    return [-abs(len(ids) - target) for ids in completion_ids]


def _math() -> Callable[..., Any]:
    require_package("math-verify", "reward.function=builtin:math")
    from math_verify import parse, verify

    def equivalent(completions: list[Any], answer: list[Any], log_extra: Log) -> list[bool | None]:
        """None where the answer itself cannot be parsed."""
        # Its own time limit is an alarm, which only the main thread can set.
        limit = 5 if threading.current_thread() is threading.main_thread() else None
        read = partial(parse, parsing_timeout=limit)
        golds = [
            read(str(gold) if re.search(r"\$|\\boxed", str(gold)) else f"${gold}$")
            for gold in answer
        ]
        pairs = zip(golds, map(completion_text, completions), strict=True)
        right: list[Any] = [
            verify(gold, read(text), timeout_seconds=limit) if gold else None
            for gold, text in pairs
        ]
        log_extra("accuracy", right)
        return right

    return equivalent


BUILT_IN: dict[str, Callable[[], Callable[..., Any]]] = {
    "gsm8k": lambda: gsm8k.reward,
    "math": _math,
    "exact_match": lambda: exact_match,
    "regex": lambda: regex,
    "length": lambda: length,
}
