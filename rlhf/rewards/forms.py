"""How TRL, verl and OpenRLHF call a reward function, and read what it returns.

Data is given as a fresh copy, so a function can change neither ours nor another response's.
"""

import logging
from collections.abc import Callable, Collection
from copy import deepcopy
from types import SimpleNamespace
from typing import Any, Protocol

from rlhf.data.columns import plain_name
from rlhf.data.episode import Episode
from rlhf.data.prompts import Prompt
from rlhf.errors import UserError
from rlhf.rewards.base import BadReply, RewardResult, as_result, as_score, one_per_response
from rlhf.rewards.loading import Parameters

logger = logging.getLogger(__name__)

Decode = Callable[[list[int]], str]

Arguments = tuple[tuple[Any, ...], dict[str, Any]]  # by position, and by keyword

_TRL_LOGGERS = ("log_extra", "log_metric")
_TRL_NAMES = (
    "prompts",
    "completions",
    "completion_ids",
    "finished",
    "trainer_state",
    *_TRL_LOGGERS,
)
# A function gets these only if it names them, and a column of the same name comes first.
_TRL_PARTS = {"thoughts": "thought", "final_answers": "answer"}
# verl's own scorers call the response by each of these names.
_VERL_RESPONSE_NAMES = ("solution_str", "model_output", "predict_str")
_VERL_BATCH_NAMES = ("data_sources", "solution_strs", "ground_truths", "extra_infos")


def check_labels(columns: Collection[str], origin: str) -> None:
    """Warn if the data has no column to send as labels."""
    if _label_column(columns) is None:
        logger.warning("%s gets empty labels. If it needs them, set data.answer_column.", origin)


def build_request(
    prompts: list[Prompt], episodes: list[Episode], decode: Decode
) -> dict[str, list[Any]]:
    """Each query is the prompt and the response, with their special tokens."""
    exchanges = [episode.last_exchange for episode in episodes]
    return {
        "query": [decode(prompt + response) for prompt, response in exchanges],
        "prompts": [decode(prompt) for prompt, _ in exchanges],
        "labels": [label_of(prompt) for prompt in prompts],
    }


def read_reply(reply: Any, episodes: list[Episode], origin: str) -> list[RewardResult]:
    """`rewards` are trained on, `scores` decide what is resampled, and `extra_logs` are logged."""
    if not isinstance(reply, dict):
        reply = {"rewards": reply}
    extra_logs = reply.get("extra_logs") or {}
    if "rewards" not in reply or not isinstance(extra_logs, dict):
        raise BadReply(
            f"{origin} must give `rewards`, and may give `extra_logs` by name. "
            f"It gave: {', '.join(map(str, reply))}."
        )

    def scores_under(key: str) -> list[float | None]:
        values = reply[key]
        if _is_scalar(values) and len(episodes) == 1:
            values = [values]
        values = one_per_response(values, len(episodes), f"{origin} gave as {key}")
        return [as_score(v, episode, origin) for v, episode in zip(values, episodes, strict=True)]

    results = [RewardResult(score) for score in scores_under("rewards")]
    if reply.get("scores") is not None:
        for result, score in zip(results, scores_under("scores"), strict=True):
            result.filter_score = score
    for name, values in extra_logs.items():
        if _is_scalar(values):
            values = [values] * len(episodes)
        values = one_per_response(values, len(episodes), f"{origin} gave as {name}")
        for result, value in zip(results, values, strict=True):
            result.log(name, value)
    return results


def _is_scalar(value: Any) -> bool:
    return isinstance(value, int | float) or getattr(value, "ndim", None) == 0


def label_of(prompt: Prompt) -> Any:
    """Return what OpenRLHF calls a prompt's label."""
    column = _label_column(prompt.columns)
    return "" if column is None else deepcopy(prompt.columns[column])


def _label_column(columns: Collection[str]) -> str | None:
    for wanted in ("answer", "label"):
        for column in columns:
            if plain_name(column) == wanted:
                return column
    return None


class Form(Protocol):
    """One trainer's way of calling a reward function."""

    names: list[str]  # of the arguments that it can give
    is_batched: bool
    logger_names: tuple[str, ...]

    def arguments(self, prompts: list[Prompt], episodes: list[Episode], step: int) -> Arguments:
        """Build the arguments of one call."""

    def read(self, returned: Any, episodes: list[Episode], origin: str) -> list[RewardResult]:
        """Check what the call returned. `origin` names the function in messages."""


def choose_form(
    origin: str,
    parameters: Parameters,
    columns: set[str],
    max_steps: int,
    decode: Decode,
    has_environments: bool,
) -> Form:
    """Tell from a function's parameters which trainer it was written for."""
    names = parameters.names
    is_trl = "completions" in names
    # In TRL's form a parameter may be a column's name, whatever that is.
    free_names = set() if is_trl else set(names) - columns
    if "solution_str" in names:
        free_names.add("solution_str")
    for response_name in _VERL_RESPONSE_NAMES:
        if response_name in free_names:
            _check_ground_truth(origin, names, columns)
            return VerlForm(response_name)
    if "solution_strs" in free_names:
        _check_ground_truth(origin, names, columns)
        return VerlBatchForm()
    if not is_trl and len(names) >= 3 and names[0] in ("queries", "query"):
        check_labels(columns, origin)
        return OpenRlhfForm(names[:3], decode)
    return TrlForm(parameters, columns, max_steps, has_environments)


class TrlForm:
    """One call for all responses, with a list for each argument and each column of the data."""

    is_batched = True
    logger_names: tuple[str, ...] = _TRL_LOGGERS

    def __init__(
        self, parameters: Parameters, columns: set[str], max_steps: int, has_environments: bool
    ) -> None:
        self._has_environments = has_environments
        self._parameters = parameters
        self._max_steps = max_steps
        # A parameter finds its column however the file spells it.
        by_plain_name = {plain_name(name): name for name in parameters.names if name not in columns}
        self._parameter_of_column = {
            column: by_plain_name.get(plain_name(column), column)
            for column in sorted(columns)
            if column not in _TRL_NAMES
        }
        column_names = self._parameter_of_column.values()
        self._parts = [name for name in _TRL_PARTS if name not in column_names]
        self.names = [*_TRL_NAMES, *self._parts, *column_names]
        if has_environments:
            self.names.append("environments")

    def arguments(self, prompts: list[Prompt], episodes: list[Episode], step: int) -> Arguments:
        kwargs: dict[str, Any] = {
            name: [deepcopy(prompt.columns.get(column)) for prompt in prompts]
            for column, name in self._parameter_of_column.items()
            if self._parameters.accepts(name)
        }
        kwargs["prompts"] = [deepcopy(prompt.content) for prompt in prompts]
        kwargs["completions"] = [
            episode.response
            if isinstance(prompt.content, str)
            else deepcopy(episode.transcript.messages)
            for prompt, episode in zip(prompts, episodes, strict=True)
        ]
        for name in self._parts:
            if name in self._parameters.names:
                kwargs[name] = [
                    getattr(episode.transcript, _TRL_PARTS[name]) for episode in episodes
                ]
        kwargs["completion_ids"] = [episode.tokens[episode.start :] for episode in episodes]
        kwargs["finished"] = [episode.finished for episode in episodes]
        kwargs["trainer_state"] = SimpleNamespace(global_step=step, max_steps=self._max_steps)
        if self._has_environments:
            kwargs["environments"] = [episode.transcript.environment for episode in episodes]
        return (), kwargs

    def read(self, returned: Any, episodes: list[Episode], origin: str) -> list[RewardResult]:
        scores = one_per_response(returned, len(episodes), f"{origin} returned")
        return [
            as_result(score, episode, origin)
            for score, episode in zip(scores, episodes, strict=True)
        ]


class VerlForm:
    """One call for each response, which returns a number or a dictionary with a `score`."""

    is_batched = False
    logger_names: tuple[str, ...] = ()

    def __init__(self, response_name: str) -> None:
        self.names = ["data_source", response_name, "ground_truth", "extra_info"]

    def arguments(self, prompts: list[Prompt], episodes: list[Episode], step: int) -> Arguments:
        return (), dict(zip(self.names, _verl_values(prompts[0], episodes[0]), strict=True))

    def read(self, returned: Any, episodes: list[Episode], origin: str) -> list[RewardResult]:
        return [_read_verl_score(returned, episodes[0], origin)]


class VerlBatchForm:
    """The form of verl's batch reward manager, in which each argument and the result is a list."""

    is_batched = True
    logger_names: tuple[str, ...] = ()

    def __init__(self) -> None:
        self.names = list(_VERL_BATCH_NAMES)

    def arguments(self, prompts: list[Prompt], episodes: list[Episode], step: int) -> Arguments:
        rows = map(_verl_values, prompts, episodes)
        columns = map(list, zip(*rows, strict=True))
        return (), dict(zip(self.names, columns, strict=True))

    def read(self, returned: Any, episodes: list[Episode], origin: str) -> list[RewardResult]:
        scores = one_per_response(returned, len(episodes), f"{origin} returned")
        return [
            _read_verl_score(score, episode, origin)
            for score, episode in zip(scores, episodes, strict=True)
        ]


class OpenRlhfForm:
    """One call for all responses, with queries, prompts and labels by position."""

    is_batched = True
    logger_names: tuple[str, ...] = ()

    def __init__(self, names: list[str], decode: Decode) -> None:
        self.names = names
        self._decode = decode

    def arguments(self, prompts: list[Prompt], episodes: list[Episode], step: int) -> Arguments:
        return tuple(build_request(prompts, episodes, self._decode).values()), {}

    def read(self, returned: Any, episodes: list[Episode], origin: str) -> list[RewardResult]:
        return read_reply(returned, episodes, origin)


def _check_ground_truth(origin: str, names: list[str], columns: set[str]) -> None:
    needs_it = "ground_truth" in names or "ground_truths" in names
    if needs_it and not columns & {"answer", "ground_truth"}:
        raise UserError(
            f"{origin} needs ground_truth. "
            f"Set data.answer_column to one of: {', '.join(sorted(columns))}."
        )


def _verl_values(prompt: Prompt, episode: Episode) -> tuple[Any, str, Any, dict[str, Any]]:
    """Return the data source, the response, the ground truth and the extra information."""
    columns = deepcopy(prompt.columns)
    ground_truth = columns.pop("answer", columns.get("ground_truth"))
    data_source = columns.pop("data_source", prompt.source)
    extra_info = columns.get("extra_info")
    if not isinstance(extra_info, dict):
        extra_info = columns
    defaults: dict[str, Any] = {"num_turns": None, "rollout_reward_scores": {}}
    return data_source, episode.response, ground_truth, defaults | extra_info


def _read_verl_score(returned: Any, episode: Episode, origin: str) -> RewardResult:
    if not isinstance(returned, dict):
        return RewardResult(as_score(returned, episode, origin))
    if "score" not in returned:
        raise BadReply(
            f"{origin} returned a dictionary without the key score. "
            f"It has: {', '.join(map(str, returned))}."
        )
    result = RewardResult(as_score(returned["score"], episode, origin))
    for name, value in returned.items():
        if name != "score":
            result.log(name, value)
    return result
