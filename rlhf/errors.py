"""Failures that end a command with a message instead of a traceback."""

import difflib
import traceback
from collections.abc import Iterable


class RunError(Exception):
    """The run cannot go on. A command prints the message and exits with `exit_status`.

    Its message is a few lines that name the cause and the fix.

    Example:
        ```python
        try:
            result = rlhf.fit("quickstart")
        except rlhf.RunError as error:
            print(f"The run stopped: {error}")
        ```
    """

    exit_status = 1


class UserError(RunError):
    """The config, data, model or reward that the user gave is at fault.

    A command exits with status 2. The error is raised before any model loads when the mistake can
    be known by then.

    Example:
        ```python
        try:
            rlhf.fit("quickstart", {"optim.lrr": 1e-5})
        except rlhf.UserError as error:
            print(error)  # Unknown key optim.lrr (on the command line). Did you mean optim.lr?
        ```
    """

    exit_status = 2


class Interrupted(RunError):
    """A signal asked the run to stop."""

    def __init__(self, signal_number: int) -> None:
        super().__init__("Stopped by a signal.")
        self.exit_status = 128 + signal_number


class StopTraining(Exception):
    """Raise this in a callback to end the run as a finished one: it saves, exports and reports.

    Args:
        reason: Why the run ends. It is printed.

    Example:
        ```python
        def on_step(metrics):
            if metrics.get("eval/reward", 0) > 0.95:
                raise StopTraining("The task is solved.")
        ```
    """

    def __init__(self, reason: str = "") -> None:
        super().__init__(reason)


def refuse_first(faults: Iterable[tuple[bool, str]]) -> None:
    """Raise the message of the first fault that holds."""
    for is_fault, message in faults:
        if is_fault:
            raise UserError(message)


def suggest(name: str, known: Iterable[str]) -> str:
    """Return a sentence that names the nearest known name, or nothing when none is near."""
    nearest = difflib.get_close_matches(name, list(known), n=1, cutoff=0.6)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def first_line(error: BaseException) -> str:
    """Return the first line of a library's error, which is short enough to quote in ours."""
    for link in (error, error.__cause__):
        if hasattr(link, "server_message"):  # The hub's first line is only a status.
            return " ".join(str(link).split())
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def describe(error: BaseException) -> str:
    """Say what the user's code raised, and in which file and line."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"raised {type(error).__name__}: {error}, at {frame.filename}, line {frame.lineno}"
