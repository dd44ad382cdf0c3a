"""Run the tests that need a CUDA device in the test's own process, on the simulated one."""

import pytest

from tests.helpers import launching
from tests.simulated_cuda import guard


@pytest.mark.slow
@pytest.mark.skipif(guard.obstacle() is not None, reason=str(guard.obstacle()))
def test_each_fast_path_is_right_and_takes_few_launches(tmp_path):
    guard.build()
    files = ["tests/kernels/test_cuda.py", "tests/simulated_cuda/launch_counts.py"]
    options = ["-q", "--tb=short", "-p", "no:cacheprovider", f"--basetemp={tmp_path}"]
    output = launching.run(["-m", "tests.simulated_cuda", "pytest", *files, *options], forked=True)
    assert "skipped" not in output
