"""`python -m tests.simulated_cuda MODULE ARGUMENTS` runs a module on the simulated device."""

import runpy
import sys

from tests.simulated_cuda.runtime import install

install()
sys.argv = sys.argv[1:]
runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
