"""What counts as a failure of users' code, and how it is put into words."""

import traceback
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from rlhf.errors import RunError, UserError
from rlhf.utils import process_state
from rlhf.utils.retries import TransientError

T = TypeVar("T")


class CallFailed(TransientError, UserError):
    """A call gave no result, and the failure policy says what happens next.

    Any other `RunError` is a fault that every call would meet, and stops the run.
    """


class CallTimedOut(CallFailed):
    """A call passed its time limit."""


class OutOfTime(BaseException):
    """Raised inside a call to end it.

    It is no `Exception`, or a reward's own `except Exception: return 0` would make a 0 of it.
    """


def describe_failure(error: BaseException) -> str:
    """Say what users' code raised and where, as the rest of a sentence about that code."""
    frames = traceback.extract_tb(error.__traceback__)
    # We stand in for `os._exit`, and wandb for `sys.exit`. The place to name is their caller.
    stand_ins = (process_state.__file__, "wandb/sdk/lib/exit_hooks.py")
    frame = [frame for frame in frames if not frame.filename.endswith(stand_ins)][-1]
    place = f"at {frame.filename}, line {frame.lineno}"
    if isinstance(error, SystemExit):
        return f"tried to exit with {error.code!r}, {place}"
    return f"raised {type(error).__name__}: {error}, {place}"


def as_run_error(error: BaseException) -> RunError:
    """Turn whatever a call raised into a `CallFailed`, unless it is one of our own errors."""
    if isinstance(error, RunError):
        return error
    failure = CallFailed(describe_failure(error))
    failure.__cause__ = error
    return failure


def call_inline(name: str, function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    """Call users' code that the run cannot go on without, such as a callback or a loss.

    It runs in this thread with no time limit, and the process's settings are put back afterwards.
    Its ordinary exceptions pass, so that the caller of `rlhf.fit` can catch them. An attempt to
    exit becomes a `UserError`, since it would otherwise look like a finished run.
    """
    try:
        return process_state.call_keeping_settings(partial(function, *args, **kwargs))
    except SystemExit as error:
        raise UserError(f"{name} {describe_failure(error)}. The run is not finished.") from error
