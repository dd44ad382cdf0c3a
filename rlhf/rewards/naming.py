"""Describe a reward that is given as Python objects by the keys of the `reward` section."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rlhf.config.entries import RESERVED_NAMES
from rlhf.errors import UserError


def name_reward(reward: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the section's keys, and the function that each `python:NAME` among them stands for.

    `reward` is one source, or a list or mapping of terms. A term may be a (source, weight) pair.
    """
    functions: dict[str, Any] = {}
    if isinstance(reward, list | tuple):
        reward = dict(zip(_term_names(reward), reward, strict=True))
    if not isinstance(reward, Mapping):
        return _source_keys(reward, "python:reward", functions), functions
    if not reward:
        raise UserError("reward is empty. Pass at least one, or None for the recipe's.")
    terms = {}
    for name, term in reward.items():
        weight = {}
        if _is_weighted(term):
            term, weight["weight"] = term
        terms[name] = weight | _source_keys(term, f"python:reward_{name}", functions)
    return {"terms": terms}, functions


def _source_keys(source: Any, reference: str, functions: dict[str, Any]) -> dict[str, Any]:
    if isinstance(source, str | Path):
        name = str(source)
        if name.startswith(("http://", "https://")):
            return {"url": name}
        return {"function" if ":" in name or name.endswith(".py") else "model": name}
    if hasattr(source, "save_pretrained"):
        raise UserError(
            "A reward model is passed by its hub id or folder, which also holds its tokenizer. "
            "Save both with save_pretrained, and pass that folder."
        )
    if not callable(source):
        raise UserError(
            "A reward must be a function or the name of one, of a model or of a server, and "
            f"not a {type(source).__name__}."
        )
    functions[reference] = source
    return {"function": reference}


def _is_weighted(term: Any) -> bool:
    return isinstance(term, tuple) and len(term) == 2


def _term_names(terms: Any) -> list[str]:
    """Name each term after its function or model, or after its place if that name will not do."""
    names: list[str] = []
    for number, term in enumerate(terms, start=1):
        reward = term[0] if _is_weighted(term) else term
        if isinstance(reward, str):
            name = re.split("[:/]", reward)[-1]
        else:
            function = getattr(reward, "func", reward)  # A partial has no name of its own.
            name = getattr(function, "__name__", type(function).__name__)
        if not re.fullmatch(r"[\w-]+", name) or name in (*names, *RESERVED_NAMES):
            name = f"reward_{number}"
        names.append(name)
    return names
