"""Try again, with growing pauses, what may work the next time."""

import time
from collections.abc import Callable
from typing import TypeVar

from rlhf.errors import RunError

T = TypeVar("T")

FIRST_PAUSE_SECONDS = 0.5
_POLL_SECONDS = 0.05


class TransientError(RunError):
    """A failure that another try may mend."""

    retry_after = 0.0  # the seconds that a server asked us to wait
    is_final = False  # whether this particular failure would only repeat itself


def with_retries(
    attempt: Callable[[], T],
    retries: int,
    longest_pause: float,
    should_give_up: Callable[[], bool],
) -> T:
    """Call `attempt`, and up to `retries` more times while it raises a `TransientError`.

    The pause between tries doubles, and is at least what the error asks for, but never more than
    `longest_pause` seconds. The last error is raised when the tries run out, or as soon as
    `should_give_up` returns true.
    """
    pause = FIRST_PAUSE_SECONDS
    for _ in range(retries):
        try:
            return attempt()
        except TransientError as error:
            if error.is_final:
                raise
            resume_at = time.monotonic() + min(max(pause, error.retry_after), longest_pause)
            while not should_give_up() and (remaining := resume_at - time.monotonic()) > 0:
                time.sleep(min(remaining, _POLL_SECONDS))
            if should_give_up():
                raise
        pause *= 2
    return attempt()
