"""The rows that `builtin:code` refuses at the start."""

import pytest

from rlhf.config.schema import SandboxConfig
from rlhf.errors import UserError
from rlhf.sandbox.local import LocalSandbox
from rlhf.sandbox.suites import read_tests
from rlhf.sandbox.trials import Trials
from tests.helpers.rewards import reward_of

pytestmark = pytest.mark.slow

SAME = "def same(got, wanted):\n    assert got == wanted\n"
TEST = "def test_it({}):\n    assert f(1) == 2\n"
FAULTS = {
    SAME + "def never():\n    same(f(1), 2)": "let an empty program pass",
    "import sys\nfrom solution import *\nf(1)\nsys.exit(0)": "whose functions do nothing pass",
    "assert max(1, 2) == 2": "let an empty program pass",
    "try: assert f(1) == 2\nexcept AssertionError: pass": "whose functions do nothing pass",
    "import pytest\n@pytest.mark.skip\n" + TEST.format(""): "let an empty program pass",
    "assert f(1) == 2\nimport not_there": "import not_there, which is not installed",
    "from math import not_there\nassert f(1)": "fail before they use the program",
    "assert f(open('data.txt').read())": "with FileNotFoundError",
    TEST.format("") + "def test_other(mocker): f()": "need the fixture mocker",
    "async " + TEST.format(""): "async def functions are not natively supported",
    "import pytest\n@pytest.mark.parametrize('n', [1])\n" + TEST.format(""): "cannot be collected",
    "import os\nassert os._exit(0) or f()": "end their own process",
    "assert f(lambda: 1) == 1": None,
    "try: import not_there\nexcept ImportError: pass\nassert f(1)": None,
    "assert LIMIT + 1 == 3 and NAMES[0]": None,
    "import random\nassert f(random.choice(ITEMS))": None,
    "def test_it(capsys, monkeypatch):\n    f()\n    assert capsys.readouterr().out": None,
}


def test_tests_that_cannot_run_or_that_need_no_program_are_found(sandbox):
    faults = Trials(SandboxConfig(), 2).faults([read_tests(tests) for tests in FAULTS])
    for (tests, expected), fault in zip(FAULTS.items(), faults, strict=True):
        assert fault is None if expected is None else expected in str(fault), (tests, fault)


def test_tests_that_are_too_slow_by_themselves_are_found(sandbox):
    suite = read_tests("import time\ntime.sleep(60)\nassert f(1)")
    (fault,) = Trials(SandboxConfig(timeout_seconds=0.5), 1).faults([suite])
    assert "pass sandbox.timeout_seconds" in fault


def test_many_rows_share_a_sandbox_and_sound_ones_are_not_tried_again(sandbox, monkeypatch):
    runs = []
    run = LocalSandbox.run
    monkeypatch.setattr(LocalSandbox, "run", lambda *args: runs.append(1) or run(*args))
    suites = [read_tests(f"assert f({n}) == 1") for n in range(60)]
    for _ in range(2):
        assert Trials(SandboxConfig(), 2).faults(suites) == [None] * 60
        assert len(runs) == 2


def test_the_refusal_names_the_rows(sandbox):
    rows = [{"tests": tests} for tests in ("assert f(1)", next(iter(FAULTS)), None)]
    with pytest.raises(UserError, match="cannot judge 2 of 3 rows") as caught:
        reward_of("builtin:code", rows)
    assert "'row 1': its tests let an empty program pass" in str(caught.value)
    assert "'row 2': it has no tests in the column tests" in str(caught.value)
