"""The part of a reward function's call that may run in a worker process, so it imports little."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rlhf.utils.threads import awaited


class Logged(NamedTuple):
    """What a function passed to `log_extra` or `log_metric`."""

    name: str
    value: Any
    is_per_response: bool


@dataclass
class Invocation:
    """One call of a function. It offers TRL's two loggers under those of `logger_names`."""

    function: Callable[..., Any]
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    logger_names: tuple[str, ...] = ()

    def __call__(self) -> tuple[Any, list[Logged]]:
        logged: list[Logged] = []

        def log_extra(name: str, values: Any) -> None:
            logged.append(Logged(name, _snapshot(values), is_per_response=True))

        def log_metric(name: str, value: Any) -> None:
            logged.append(Logged(name, _snapshot(value), is_per_response=False))

        loggers = {"log_extra": log_extra, "log_metric": log_metric}
        kwargs = {name: loggers[name] for name in self.logger_names} | self.kwargs
        return awaited(self.function(*self.args, **kwargs)), logged


def _snapshot(value: Any) -> Any:
    """The function may go on to change a list or a tensor that it has logged."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return list(value) if isinstance(value, list) else value
