"""Try again, with growing pauses, what may work the next time."""

import random
import time
from collections.abc import Callable
from typing import TypeVar

from rlhf.errors import RunError

T = TypeVar("T")

FIRST_PAUSE_SECONDS = 0.5
_LONGEST_RATE_PAUSE_SECONDS = 8
_POLL_SECONDS = 0.05
_jitter = random.Random()  # not the global stream, which users' code may have seeded


class TransientError(RunError):
    """A failure that another try may mend."""

    retry_after = 0.0  # the seconds that a server asked us to wait
    is_final = False  # whether this particular failure would only repeat itself
    is_rate_limit = False  # whether to wait it out, which uses up no try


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
    while True:
        try:
            return attempt()
        except TransientError as error:
            retries -= not error.is_rate_limit
            if error.is_final or retries < 0:
                raise
            if error.is_rate_limit:  # Calls that were turned away together must not return so.
                pause = min(pause, _LONGEST_RATE_PAUSE_SECONDS) * _jitter.uniform(0.75, 1)
            resume_at = time.monotonic() + min(max(pause, error.retry_after), longest_pause)
            while not should_give_up() and (remaining := resume_at - time.monotonic()) > 0:
                time.sleep(min(remaining, _POLL_SECONDS))
            if should_give_up():
                raise
        pause *= 2
