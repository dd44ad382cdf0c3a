"""Run a worker with this process's CPU time as its clock, so that a busy machine does not count.

It is run by its path, from the checkout whose worker is wanted: `python cpu_clock.py MODULE ARGS`.
"""

import runpy
import sys
import time

if __name__ == "__main__":
    time.perf_counter = time.process_time
    sys.path[0] = "."
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__")
