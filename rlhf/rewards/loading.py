"""Find the function that `reward.function` names, and tell when its code has changed."""

import hashlib
import inspect
import re
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rlhf.errors import UserError
from rlhf.rewards import builtin, gsm8k
from rlhf.utils.plugins import NO_OBJECTS, Objects, load_module, load_named, load_object

_KEY = "reward.function"
# Stored V* caches are keyed by these. Change one when its function's scores change, and only then.
_OUR_FINGERPRINTS = {
    builtin.length: "825786f8f701d073",
    builtin.regex: "825786f8f701d073",
    builtin.exact_match: "final-answer-1",
    builtin.equivalent_math: "final-answer-1",
    gsm8k.reward: "final-answer-1",
    gsm8k.brief_answer_reward: "final-answer-1",
}


def load_function(reference: str, objects: Objects = NO_OBJECTS) -> Callable[..., Any]:
    """Load `builtin:NAME`, `FILE.py`, `FILE.py:NAME`, `package.module:NAME` or `python:NAME`."""
    if reference.startswith("builtin:"):
        # `builtin:code` is no function and never comes here, but a misspelt name is told of it.
        return load_named(reference, _KEY, builtin.BUILT_IN | {"code": None})()
    if reference.endswith(".py"):
        reference = f"{reference}:{_conventional_name(reference)}"
    return load_object(reference, _KEY, objects)


def _conventional_name(path: str) -> str:
    """Choose between the names that OpenRLHF and verl assume. The file's own function wins."""
    module = load_module(path, _KEY)
    reward_func = getattr(module, "reward_func", None)
    if reward_func is None:
        return "compute_score"
    is_imported = getattr(reward_func, "__module__", None) != module.__name__
    if is_imported and hasattr(module, "compute_score"):
        return "compute_score"
    return "reward_func"


def is_ours(function: Callable[..., Any]) -> bool:
    """Tell whether this is a built-in reward, by whichever name it was loaded."""
    return inspect.isfunction(function) and function in _OUR_FINGERPRINTS


def never_returns(function: Callable[..., Any]) -> bool:
    """Tell whether a function's source is at hand, and has no `return`."""
    try:
        return not re.search(r"\b(?:return|lambda)\b", inspect.getsource(function))
    except (OSError, TypeError):
        return False


def fingerprint(reference: str, function: Callable[..., Any]) -> str:
    """Return a text that changes whenever the file that holds the function does."""
    if reference.startswith("python:"):  # it may depend on anything in the caller's process
        return uuid.uuid4().hex
    file = Path(reference.rpartition(":")[0] or reference).expanduser()
    if file.suffix != ".py":
        if is_ours(function):
            return _OUR_FINGERPRINTS[function]
        module = inspect.getmodule(function)
        file = Path(getattr(module, "__file__", None) or "")
    source = file.read_bytes() if file.is_file() else b""
    return hashlib.sha256(source).hexdigest()[:16]


class Parameters:
    """The parameters that a function names, and whether it takes any others."""

    def __init__(self, function: Callable[..., Any]) -> None:
        parameters = inspect.signature(function).parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        self.names = [parameter.name for parameter in named]
        self.required = [p.name for p in named if p.default is p.empty]
        self.takes_any = any(p.kind == p.VAR_KEYWORD for p in parameters)

    def accepts(self, name: str) -> bool:
        return self.takes_any or name in self.names

    def check(self, reference: str, offered: list[str], kwargs: dict[str, Any]) -> None:
        """Refuse a parameter that nothing would fill, and a key of `kwargs` that none takes."""
        available = [*offered, *kwargs]
        for name in self.required:
            if name not in available:
                raise UserError(
                    f"{_KEY}={reference} needs the argument {name}, which is neither a column of "
                    f"the data nor in reward.kwargs. It can be given: {', '.join(available)}."
                )
        for name in sorted(kwargs):
            if not self.accepts(name):
                raise UserError(
                    f"reward.kwargs.{name} is not an argument of {reference}. "
                    f"It takes: {', '.join(self.names)}."
                )
