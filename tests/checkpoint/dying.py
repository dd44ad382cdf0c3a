"""Train, and send this process a signal just before its Nth change to a folder.

Usage: python -m tests.checkpoint.dying SIGNAL N FOLDER [key=value ...]
"""

import itertools
import os
import sys

from rlhf import train

CHANGES = ("os.rename", "os.mkdir", "shutil.rmtree", "shutil.move")


def main(signal_number, fatal_change, folder, *overrides):
    changes = itertools.count(1)

    def count_changes(event, arguments):
        is_write = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if not is_write and event not in CHANGES:
            return
        if str(arguments[0]).startswith(folder) and next(changes) == int(fatal_change):
            os.kill(os.getpid(), int(signal_number))

    sys.addaudithook(count_changes)
    return train.main(overrides)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
