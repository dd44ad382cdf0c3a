"""From the config's `env` section to what answers in a conversation."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from rlhf.config.schema import EnvConfig
from rlhf.envs.calculator import calculator
from rlhf.envs.protocol import EnvRunner
from rlhf.envs.tools import ToolUse
from rlhf.errors import UserError
from rlhf.tasks.guess_number import GuessNumber
from rlhf.utils.plugins import load_named


def load_tools(options: EnvConfig) -> dict[str, Callable[..., Any]]:
    tools = [load_named(name, "env.tools", {"calculator": calculator}) for name in options.tools]
    return {tool.__name__: tool for tool in tools}


def conversation_host(options: EnvConfig) -> EnvRunner | None:
    if options.tools:
        # A tool's own time limit comes first, and gives an observation.
        make = partial(ToolUse, load_tools(options), options.timeout_seconds)
        return EnvRunner("env.tools", make, 2 * options.timeout_seconds + 1, reads_markup=True)
    if options.name is None:
        return None
    if ":" not in options.name:
        raise UserError(
            f"env.name={options.name} must be FILE.py:CLASS. For a Gymnasium id, set model.kind=choice."
        )
    kind = load_named(options.name, "env.name", {"guess_number": GuessNumber})
    if not all(callable(getattr(kind, method, None)) for method in ("reset", "step")):
        raise UserError(
            f"env.name={options.name} must be a class with the methods reset(row, seed) and step(reply)."
        )
    try:
        inspect.signature(kind).bind(**options.kwargs)
    except TypeError as error:
        raise UserError(f"env.kwargs do not fit {options.name}: {error}.") from None
    return EnvRunner(
        f"env.name={options.name}", partial(kind, **options.kwargs), options.timeout_seconds
    )
