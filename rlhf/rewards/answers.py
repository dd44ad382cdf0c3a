"""Find the final answer in a reply, and the truth in whatever a data set holds as its answer."""

import re
from decimal import Decimal
from typing import Any, NamedTuple

from rlhf.errors import UserError

_BRACE_OR_BOX = re.compile(r"(?P<box>\\(?:boxed|fbox) *\{)|\\.|[{}]")
_ANSWER_IS = re.compile(r"answer(?: is:?|:)", re.IGNORECASE)
_ANSWER_KEYS = ("text", "value", "aliases")  # as in SQuAD and TriviaQA


class BadAnswer(UserError):
    """A row's answer is of no use to a check."""

    def __init__(self, answer: Any, fault: str) -> None:
        self.reason = f"its answer {repr(answer)[:120]} {fault}"
        super().__init__(f"A row cannot be judged: {self.reason}. Check data.answer_column.")

    def __reduce__(self) -> tuple[Any, ...]:
        return UserError, self.args  # for a user's reward that calls ours in a worker process


class Box(NamedTuple):
    start: int
    end: int
    content: str


def final_answer(completion: Any) -> str:
    """Return the text of a reply, or of the last of some messages, after any `<think>` block."""
    text = completion if isinstance(completion, str) else completion[-1]["content"]
    return text.rpartition("</think>")[2].partition("<think>")[0]


def find_boxes(text: str) -> list[Box]:
    r"""Return each outermost `\boxed{}`. One that is left open takes back those before it."""
    boxes = []
    opening = None
    depth = 0
    for match in _BRACE_OR_BOX.finditer(text):
        if opening is None:
            if match["box"]:
                opening, depth = match, 1
        elif match["box"] or match[0] == "{":
            depth += 1
        elif match[0] == "}" and (depth := depth - 1) == 0:
            boxes.append(Box(opening.start(), match.end(), text[opening.end() : match.start()]))
            opening = None
    return boxes if opening is None else []


def is_missing(answer: Any) -> bool:
    """Tell whether a row's answer is an empty cell, in any file format's way."""
    if isinstance(answer, list | tuple):
        return all(map(is_missing, answer))
    return answer is None or str(answer).strip() == "" or answer != answer


def spellings(answer: Any) -> list[str]:
    """Return the texts that a row accepts: its answer, or each of a list of them."""
    given = answer.tolist() if hasattr(answer, "tolist") else answer
    if isinstance(given, dict):
        given = [given[key] for key in _ANSWER_KEYS if key in given]
    if is_missing(given):
        raise BadAnswer(answer, "holds no text and no number")
    if isinstance(given, list | tuple):
        return [text for each in given if not is_missing(each) for text in spellings(each)]
    if isinstance(given, float):
        return [str(given), format(Decimal(str(given)).normalize(), "f")]
    return [str(given)]


def stated_answer(solution: str) -> str:
    """Return what a worked solution marks as its result. An answer alone marks none."""
    if "####" in solution:
        return solution.rpartition("####")[2].strip().partition("\n")[0]
    if boxes := find_boxes(solution):
        return boxes[-1].content
    return _ANSWER_IS.split(solution)[-1]
