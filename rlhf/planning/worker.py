"""The process in which a rank that has joined real ones rehearses a step."""

import sys
from contextlib import redirect_stdout

import cloudpickle

from rlhf.errors import RunError

if __name__ == "__main__":
    with redirect_stdout(sys.stderr):
        try:
            result = cloudpickle.load(sys.stdin.buffer)()
        except RunError as error:
            result = error
    cloudpickle.dump(result, sys.stdout.buffer)
