"""Sandboxes for tests: bubblewrap where it works, and a stand-in for a SandboxFusion server."""

import json
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from rlhf.config.schema import SandboxConfig
from rlhf.sandbox.opening import open_sandbox
from tests.helpers.reward_server import serving


def confined(**limits):
    """Open a sandbox, or skip the test if bubblewrap cannot work on this machine."""
    # Our own probe is not asked, so that a fault in our command line fails and does not skip.
    command = ["bwrap", "--unshare-all", "--unshare-user", "--disable-userns"]
    command += ["--ro-bind", "/", "/", "true"]
    user = 65534 if Path("/proc/self").stat().st_uid == 0 else None
    try:
        subprocess.run(command, user=user, cwd="/", check=True, capture_output=True, text=True)
    except OSError as error:
        pytest.skip(f"needs bubblewrap: {error}")
    except subprocess.CalledProcessError as error:
        pytest.skip(f"needs a bubblewrap that may make namespaces: {error.stderr.strip()}")
    return open_sandbox(SandboxConfig(**limits))


def fusion_reply(run_result, status="Success", message=""):
    reply = {"status": status, "message": message, "compile_result": None, "files": {}}
    return 200, json.dumps(reply | {"run_result": run_result})


def run_code(body):
    """Answer as SandboxFusion's `/run_code` does. Only a test's own programs may be sent here."""
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "script.py")
        script.write_text(body["code"])
        try:
            done = subprocess.run(
                [sys.executable, script],
                input=body["stdin"],
                cwd=folder,
                timeout=body["run_timeout"],
                capture_output=True,
                text=True,
            )
        except subprocess.TimeoutExpired:
            result = {"status": "TimeLimitExceeded", "return_code": None}
            return fusion_reply(result | {"stdout": None, "stderr": None}, "Failed")
    result = {"status": "Finished", "return_code": done.returncode}
    status = "Failed" if done.returncode else "Success"
    return fusion_reply(result | {"stdout": done.stdout, "stderr": done.stderr}, status)


@contextmanager
def fusion_server():
    with serving() as server:
        server.answer = run_code
        server.url = f"http://127.0.0.1:{server.server_port}"
        yield server
