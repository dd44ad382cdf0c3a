"""Run programs on a SandboxFusion server."""

from base64 import b64decode, b64encode
from http import HTTPStatus

from rlhf.config.schema import SandboxConfig
from rlhf.sandbox.base import ENVIRONMENT, MIB, Execution
from rlhf.usercode.failures import CallFailed
from rlhf.usercode.runner import clock
from rlhf.utils.http import HttpClient, NoReply, Reply

_QUEUE_SECONDS = 60  # that a busy server may take beyond the program's own time
_BYTES_PER_OUTPUT_BYTE = 4  # A reply holds two streams, in base64.
# The server reads its pipes only after the exit, so a program that fills one would hang: the
# streams go to files. It also makes the memory limit the stack's, which leaves a thread no room.
_LAUNCHER = """
import os, resource, sys
for descriptor, name in (1, ".stdout"), (2, ".stderr"):
    os.dup2(os.open(name, os.O_WRONLY | os.O_CREAT), descriptor)
resource.setrlimit(resource.RLIMIT_STACK, (2**23, resource.getrlimit(resource.RLIMIT_STACK)[1]))
resource.setrlimit(resource.RLIMIT_AS, ({memory}, {memory}))
resource.setrlimit(resource.RLIMIT_FSIZE, ({output}, {output}))
os.execve(sys.executable, [sys.executable, "main.py"], dict(os.environ, **{environment}))
"""


class FusionSandbox:
    """Posts each program to `/run_code`. How well it is confined is up to the server."""

    def __init__(self, options: SandboxConfig) -> None:
        self._options = options
        self._url = str(options.url).rstrip("/").removesuffix("/run_code") + "/run_code"
        self._client = HttpClient(None, options.output_mb * MIB * _BYTES_PER_OUTPUT_BYTE)
        self._launcher = _LAUNCHER.format(
            memory=options.memory_mb * MIB, output=options.output_mb * MIB, environment=ENVIRONMENT
        )

    def run(self, source: str, stdin: str = "") -> Execution:
        options = self._options
        request = {
            "language": "python",
            "code": self._launcher,
            "files": {"main.py": b64encode(source.encode(errors="replace")).decode()},
            "fetch_files": [".stdout", ".stderr"],
            "stdin": stdin.encode(errors="replace").decode(),
            "run_timeout": options.timeout_seconds,
            "memory_limit_MB": options.memory_mb,
        }
        seconds = options.timeout_seconds + _QUEUE_SECONDS
        try:
            with clock.paused():
                reply = self._client.request(self._url, request, seconds)
        except NoReply as error:
            raise CallFailed(f"asked sandbox.url={options.url}, which {error}") from None
        execution = self._read(reply)
        if execution is None:
            failure = CallFailed(
                f"asked sandbox.url={options.url}, which did not run the program. It answered "
                f"{reply.status}: {reply.text[:300]!r}"
            )
            failure.retry_after = reply.retry_after
            raise failure
        return execution

    def _read(self, reply: Reply) -> Execution | None:
        """Return how the program ended, or None if the server itself failed."""
        if reply.status != HTTPStatus.OK:
            return None
        try:
            answer = reply.json()
            result = answer["run_result"]
            streams = [b64decode(answer["files"].get(name, "")) for name in (".stdout", ".stderr")]
            stdout, stderr = (stream.decode(errors="replace") for stream in streams)
            stderr += result["stderr"] or ""  # that of a Python which did not start
        except (ValueError, LookupError, TypeError, AttributeError):
            return None
        if max(map(len, streams)) >= self._options.output_mb * MIB:
            return Execution(stdout, stderr, exit_status=None, limit="output")
        match result:
            case {"status": "TimeLimitExceeded"}:
                return Execution(stdout, stderr, exit_status=None, limit="time")
            case {"status": "Finished", "return_code": int(exit_status)}:
                return Execution(stdout, stderr, exit_status)
        return None
