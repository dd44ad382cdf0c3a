"""The client of a SandboxFusion server, against a stand-in on loopback."""

import pytest

from rlhf.config.schema import SandboxConfig
from rlhf.errors import UserError
from rlhf.sandbox.base import Execution
from rlhf.sandbox.fusion import FusionSandbox
from rlhf.sandbox.opening import open_sandbox
from rlhf.sandbox.suites import read_tests
from rlhf.sandbox.trials import Trials
from rlhf.usercode.failures import CallFailed
from tests.helpers.sandboxes import fusion_reply


@pytest.mark.slow
def test_the_server_runs_programs_and_tests(server, monkeypatch):
    monkeypatch.setenv("PATH", "")  # It needs no bubblewrap here.
    sandbox = open_sandbox(SandboxConfig(url=server.url, timeout_seconds=7, memory_mb=99))
    execution = sandbox.run("print(input()); raise SystemExit(3)", "hi")
    assert (execution.stdout, execution.exit_status) == ("hi\n", 3)
    path, _, body = server.requests[-1]
    assert path == "/run_code"
    assert body == body | {"language": "python", "run_timeout": 7, "memory_limit_MB": 99}
    suite = read_tests(["assert f(2) == 4"])
    assert suite.check("f = lambda x: 2 * x", sandbox) == "passed"
    assert suite.check("import os; os._exit(0)", sandbox) == "failed"
    suite = read_tests("class TestIt:\n    def test_it(self): assert f(2) == 4")
    assert suite.check("f = lambda x: 2 * x", sandbox) == "passed"
    assert suite.check("f = lambda x: 3 * x", sandbox) == "failed"
    useless = read_tests("def never(): assert f()")
    faults = Trials(SandboxConfig(url=server.url), 1).faults([suite, useless])
    assert faults == [None, "let an empty program pass"]
    hasty = FusionSandbox(SandboxConfig(url=f"{server.url}/run_code", timeout_seconds=0.1))
    assert hasty.run("import time; time.sleep(60)").limit == "time"


@pytest.mark.slow
def test_a_program_may_start_threads_and_print_up_to_our_limit(server):
    sandbox = FusionSandbox(SandboxConfig(url=server.url, output_mb=2, timeout_seconds=5))
    threaded = "import threading; threading.Thread(target=print, args=['hi']).start()"
    assert sandbox.run(threaded) == Execution("hi\n", "", 0)
    loud = "import sys; print('x' * 2_000_000); sys.stderr.buffer.write(b'a\\xff')"
    assert sandbox.run(loud) == Execution("x" * 2_000_000 + "\n", "a\ufffd", 0)
    assert sandbox.run("while True: print('x' * 999)").limit == "output"
    assert "MemoryError" in sandbox.run("bytearray(2**30)").stderr


@pytest.mark.parametrize(
    "reply",
    [
        (503, "busy"),
        (200, "<html>"),
        (200, "[]"),
        fusion_reply(None, "SandboxError", "no disk"),
        fusion_reply({"status": "Error", "stdout": None, "stderr": "no disk"}, "SandboxError"),
    ],
)
def test_a_fault_of_the_server_is_not_blamed_on_the_program(server, reply):
    server.answer = lambda body: reply
    options = SandboxConfig(url=server.url)
    with pytest.raises(CallFailed, match="did not run the program"):
        FusionSandbox(options).run("pass")
    with pytest.raises(UserError, match="Check that a SandboxFusion server is there"):
        open_sandbox(options)
