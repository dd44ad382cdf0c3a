"""Sandboxes for tests: bubblewrap where it works, and a stand-in for a SandboxFusion server."""

import json
import subprocess
import sys
import tempfile
from base64 import b64decode, b64encode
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


def fusion_reply(run_result, status="Success", message="", files=None):
    reply = {"status": status, "message": message, "compile_result": None, "files": files or {}}
    return 200, json.dumps(reply | {"run_result": run_result})


def run_code(body):
    """Answer as SandboxFusion's `/run_code` does. Only a test's own programs may be sent here.

    Like it, this makes the memory limit that of the stack too, and reads no pipe before the exit.
    """
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as stdin:
        for name, content in body.get("files", {}).items():
            Path(folder, name).write_bytes(b64decode(content))
        Path(folder, "script.py").write_text(body["code"])
        stdin.write(body["stdin"].encode())
        stdin.seek(0)
        kib = body["memory_limit_MB"] * 1024
        shell = f'ulimit -S -v {kib} -d {kib} -s {kib}; exec "$0" script.py'
        pipes = {"stdin": stdin, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        command = ["/bin/bash", "-c", shell, sys.executable]
        with subprocess.Popen(command, cwd=folder, errors="replace", **pipes) as process:
            try:
                result = {"status": "Finished", "return_code": process.wait(body["run_timeout"])}
            except subprocess.TimeoutExpired:
                process.kill()
                result = {"status": "TimeLimitExceeded", "return_code": None}
            result |= {"stdout": process.stdout.read(), "stderr": process.stderr.read()}
        paths = [Path(folder, name) for name in body.get("fetch_files", [])]
        files = {p.name: b64encode(p.read_bytes()).decode() for p in paths if p.is_file()}
    return fusion_reply(result, "Success" if result["return_code"] == 0 else "Failed", files=files)


@contextmanager
def fusion_server():
    with serving() as server:
        server.answer = run_code
        server.url = f"http://127.0.0.1:{server.server_port}"
        yield server
