"""The reward `builtin:code`: 1 if the response's program passes all of the row's tests."""

import itertools
import re
from collections.abc import Iterable
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

from rlhf.config.schema import SandboxConfig
from rlhf.config.schema.reward import CODE_REWARD
from rlhf.data.episode import Episode
from rlhf.data.prompts import Prompt
from rlhf.distributed.world import World
from rlhf.errors import UserError
from rlhf.rewards.answers import is_missing
from rlhf.rewards.base import RewardResult, RowCheck
from rlhf.rewards.calls import RewardCaller
from rlhf.sandbox.opening import open_sandbox
from rlhf.sandbox.suites import BadTests, PythonTests, Suite, read_tests
from rlhf.sandbox.trials import Trials

# A fence may share its line. A block that is cut off, or ends at a stop string, has no closing one.
_BLOCK = re.compile(
    r"(?:^(?P<indent> *))?```+(?:(?P<python>(?i:python3?|py))\b(?: *\r?\n| +)|(?P<other>[^`\n]*)\n)"
    r"(?P<code>.*?)(?:^ *```+|```+(?=[\s<]|\Z)|\Z)",
    re.DOTALL | re.MULTILINE,
)
_ANY_PROGRAM = r"^[ \t]*(?:def|class|return)\b"
_ROWS_AT_ONCE = 4096


@dataclass(frozen=True)
class CodeColumns:
    """The reward's `kwargs`.

    Attributes:
        tests_column: The column that holds the tests.
        prefix_column: A column whose text is put before the program, such as HumanEval's `prompt`.
    """

    tests_column: str = "tests"
    prefix_column: str | None = None


class CodeScorer:
    """Runs each response's program in a sandbox."""

    name = f"reward.function={CODE_REWARD}"

    def __init__(
        self,
        kwargs: dict[str, Any],
        options: SandboxConfig,
        caller: RewardCaller,
        world: World,
    ) -> None:
        known = [field.name for field in fields(CodeColumns)]
        if unknown := sorted(set(kwargs) - set(known)):
            raise UserError(
                f"reward.kwargs.{unknown[0]} is not an argument of {CODE_REWARD}. "
                f"It takes: {', '.join(known)}."
            )
        self._columns = CodeColumns(**kwargs)
        self._caller = caller
        self._world = world
        self._sandbox = open_sandbox(options)
        self._options = options
        self._unusable: set[str] = set()  # the tests that failed their trial, on any rank
        self.fingerprint = f"pytest {options!r}"  # The limits decide which programs pass.

    def check_rows(self, prompts: Iterable[Prompt], check: RowCheck, concurrency: int) -> None:
        """Read every row's tests, and try them on an empty program.

        Every rank must call this, with its share of the rows.
        """
        columns: set[str] = set()
        trials = Trials(self._options, concurrency)
        prompts = iter(prompts)
        with self._world.propagate_errors():
            while batch := list(itertools.islice(prompts, _ROWS_AT_ONCE)):
                untried = []
                for prompt in batch:
                    columns.update(prompt.columns)
                    if (suite := self._check_row(prompt, check)) is not None:
                        untried.append((prompt, suite))
                faults = trials.faults([suite for _, suite in untried])
                for (prompt, suite), fault in zip(untried, faults, strict=True):
                    check.add(prompt, fault and f"its tests {fault}")
                    if fault:
                        self._unusable.add(suite.digest)
        self._unusable = set().union(*self._world.gather(sorted(self._unusable)))
        advice = "Mend their tests, or set reward.kwargs.tests_column to one of: "
        check.conclude(self.name, advice + ", ".join(sorted(columns)))

    def _check_row(self, prompt: Prompt, check: RowCheck) -> PythonTests | None:
        """Count a row, or return its tests if only a trial can tell whether they are sound."""
        try:
            suite = self._read_tests(prompt)
        except BadTests as error:
            check.add(prompt, f"its tests {error}")
            return None
        if suite is None:
            column = self._columns.tests_column
            if is_missing(prompt.columns.get(column)):
                check.add_inapplicable(prompt, f"it has no tests in the column {column}")
            else:
                check.add(prompt, "it has no tests that use the program")
            return None
        self._prefix(prompt)
        if isinstance(suite, PythonTests) and suite.needs_trial:
            return suite
        check.add(prompt, None)
        return None

    def score(
        self, prompts: list[Prompt], episodes: list[Episode], step: int
    ) -> list[RewardResult]:
        with self._world.propagate_errors():
            # Python's parser is not safe in threads. A group's episodes share one prompt.
            distinct_prompts = {id(prompt): prompt for prompt in prompts}
            suites = {key: self._suite(prompt) for key, prompt in distinct_prompts.items()}
            return self._caller.score_in_batches(
                partial(self._score_one, suites), prompts, episodes, batch_size=1, concurrently=True
            )

    def _score_one(
        self, suites: dict[int, Suite | None], prompts: list[Prompt], episodes: list[Episode]
    ) -> list[RewardResult]:
        (prompt,) = prompts
        (episode,) = episodes
        suite = suites[id(prompt)]
        if suite is None:
            return [RewardResult()]
        answer = _whole_answer(prompt, episode)
        program = self._prefix(prompt) + extract_program(answer, suite.sign_of_program)
        verdict = suite.check(program, self._sandbox)
        result = RewardResult(float(verdict == "passed"))
        result.log("pass_rate", verdict == "passed")
        result.log("timed_out", verdict == "time")
        return [result]

    def _suite(self, prompt: Prompt) -> Suite | None:
        """Return a row's tests, or None for a row that was allowed at the start to go unscored."""
        try:
            suite = self._read_tests(prompt)
        except BadTests:
            return None
        return None if isinstance(suite, PythonTests) and suite.digest in self._unusable else suite

    def _read_tests(self, prompt: Prompt) -> Suite | None:
        columns = (self._columns.tests_column, "entry_point", "test_setup_code", "metadata")
        return read_tests(*map(prompt.columns.get, columns))

    def _prefix(self, prompt: Prompt) -> str:
        column = self._columns.prefix_column
        if column is None:
            return ""
        prefix = prompt.columns.get(column)
        if not isinstance(prefix, str):
            raise UserError(
                f"{_describe(prompt)} has no text in the column {column}. Set "
                f"reward.kwargs.prefix_column to one of: {', '.join(prompt.columns)}."
            )
        return prefix


def extract_program(answer: str, sign: str = _ANY_PROGRAM) -> str:
    """Return the last block of code that holds the pattern `sign`, or else looks like a program.

    Blocks that are labelled Python come before unlabelled ones. With no block it is all the answer.
    """
    blocks = list(_BLOCK.finditer(answer))
    labelled = [block for block in blocks if block["python"]]
    unlabelled = [block for block in blocks if not (block["python"] or block["other"].strip())]
    candidates = [
        re.sub(f"^{block['indent'] or ''}", "", block["code"], flags=re.MULTILINE)
        for block in [*reversed(labelled), *reversed(unlabelled)]
    ]
    if not blocks or blocks[0] in unlabelled:  # The first fence may close what the prompt opened.
        candidates.append(answer[: blocks[0].start()] if blocks else answer.removesuffix("```"))
    for pattern in (sign, _ANY_PROGRAM, r"\S"):
        for candidate in candidates:
            if re.search(pattern, candidate, re.MULTILINE):
                return candidate
    return answer


def _whole_answer(prompt: Prompt, episode: Episode) -> str:
    """Return the last reply without its thought, and with the start that the prompt gave it."""
    transcript = episode.transcript
    is_first_reply = sum(message["role"] == "assistant" for message in transcript.messages) == 1
    if prompt.messages and prompt.is_prefilled and is_first_reply and not transcript.thought:
        return prompt.messages[-1]["content"] + transcript.answer
    return transcript.answer


def _describe(prompt: Prompt) -> str:
    return f"The row of {prompt.source} with the prompt {prompt.text[:120]!r}"
