"""The names of columns: how they are compared, and which of them have a meaning."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass

from rlhf.config.schema import DataConfig

CONVERSATION_COLUMNS = ("messages", "conversations")
_FIXED_COLUMNS = ("prompt", "input", "text", "margin", "vstar", "state", "choices")


def plain_name(name: str) -> str:
    """Return a name without its letter case and stray spaces, which is how names are compared."""
    return "_".join(name.strip("\ufeff").casefold().split())


@dataclass(frozen=True)
class KnownColumns:
    """The columns that have a meaning under one `data` section."""

    spellings: Mapping[str, str]  # from each plain name to the config's spelling
    prompt: str  # the value of `data.prompt_column`
    prompts: frozenset[str]  # the plain names of the columns that may hold the prompt


def known_columns(data: DataConfig) -> KnownColumns:
    """Return the columns that `data` names, with those that always have a meaning."""
    return _known_columns(
        data.prompt_column,
        data.answer_column,
        data.completion_column,
        data.chosen_column,
        data.rejected_column,
    )


@functools.cache
def _known_columns(
    prompt: str, answer: str | None, completion: str, chosen: str, rejected: str
) -> KnownColumns:
    names = (*CONVERSATION_COLUMNS, *_FIXED_COLUMNS, prompt, answer, completion, chosen, rejected)
    prompts = [prompt]
    if prompt == "prompt":
        prompts += ["input", "instruction", "text", "state", chosen, *CONVERSATION_COLUMNS]
    return KnownColumns(
        spellings={plain_name(name): name for name in names if name},
        prompt=prompt,
        prompts=frozenset(map(plain_name, prompts)),
    )
