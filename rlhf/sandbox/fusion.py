"""Run programs on a SandboxFusion server."""

from http import HTTPStatus

from rlhf.config.schema import SandboxConfig
from rlhf.sandbox.base import MIB, Execution
from rlhf.usercode.failures import CallFailed
from rlhf.usercode.runner import clock
from rlhf.utils.http import HttpClient, NoReply, Reply

_QUEUE_SECONDS = 60  # that a busy server may take beyond the program's own time
_BYTES_PER_OUTPUT_BYTE = 13  # A reply holds two streams, and JSON may spell a byte with six.


class FusionSandbox:
    """Posts each program to `/run_code`. How well it is confined is up to the server."""

    def __init__(self, options: SandboxConfig) -> None:
        self._options = options
        self._url = str(options.url).rstrip("/").removesuffix("/run_code") + "/run_code"
        self._client = HttpClient(None, options.output_mb * MIB * _BYTES_PER_OUTPUT_BYTE)

    def run(self, source: str, stdin: str = "") -> Execution:
        options = self._options
        request = {
            "language": "python",
            # The server could not write a lone surrogate to a file.
            "code": source.encode(errors="replace").decode(),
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
            result = reply.json()["run_result"]
            stdout = result["stdout"] or ""
            stderr = result["stderr"] or ""
        except (ValueError, LookupError, TypeError):
            return None
        if max(len(stdout), len(stderr)) >= self._options.output_mb * MIB:
            return Execution(stdout, stderr, exit_status=None, limit="output")
        match result:
            case {"status": "TimeLimitExceeded"}:
                return Execution(stdout, stderr, exit_status=None, limit="time")
            case {"status": "Finished", "return_code": int(exit_status)}:
                return Execution(stdout, stderr, exit_status)
        return None
