"""What every kind of sandbox takes and gives."""

from dataclasses import dataclass
from typing import Literal, Protocol

MIB = 2**20
ENVIRONMENT = {
    "PYTHONHASHSEED": "0",  # A verdict must not depend on the order of a set.
    "PYTHONUTF8": "1",
    # Every thread counts as a process, and its arena as memory.
    "MALLOC_ARENA_MAX": "1",
    "OMP_NUM_THREADS": "1",
}


@dataclass(frozen=True)
class Execution:
    """What one run of a program came to.

    Attributes:
        stdout: What it printed.
        stderr: What it printed as errors.
        exit_status: Its exit status, or None if it was stopped at a limit.
        limit: The limit at which it was stopped. The other limits make a call in the program fail.
    """

    stdout: str
    stderr: str
    exit_status: int | None
    limit: Literal["time", "output"] | None = None


class Sandbox(Protocol):
    """Runs Python programs. Several threads may use it at once."""

    def run(self, source: str, stdin: str = "") -> Execution:
        """Run a program to its end, or raise `CallFailed` if the sandbox itself fails.

        The sandbox has a time limit of its own, so the caller's is not charged.
        """
