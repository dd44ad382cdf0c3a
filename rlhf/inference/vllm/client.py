"""Talk to vLLM servers, and go on when one of them fails."""

import threading
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from http import HTTPStatus
from typing import Any, TypeVar

from rlhf.distributed.world import World
from rlhf.errors import Interrupted, RunError, UserError
from rlhf.utils.http import HttpClient, NoReply, Reply, TimedOut
from rlhf.utils.retries import TransientError, with_retries
from rlhf.utils.threads import in_background

_MOST_BYTES = 2**28
_QUICK_CALL_SECONDS = 60
# vLLM fills in whatever a request leaves out from the checkpoint's generation config.
PLAIN_SAMPLING = {
    "n": 1,
    "top_p": 1.0,
    "top_k": 0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "min_tokens": 0,
    "ignore_eos": True,  # the ends are those in `stop_token_ids`, and no others
    "skip_special_tokens": False,
    "include_stop_str_in_output": True,
}
_DEFAULT_LIMITS = {"VLLM_MAX_STOP_STRINGS": 4, "VLLM_MAX_COMPLETION_PROMPTS": 1024}
_TOKEN_IDS = {"return_token_ids": True, "return_tokens_as_token_ids": True}

T = TypeVar("T")

_LONGEST_PAUSE_SECONDS = 30
_POLL_SECONDS = 0.05


class Unavailable(TransientError):
    """The server gave no usable answer, and another try may succeed."""


class Busy(Unavailable):
    """The server answered with an error, so it has not just restarted."""


class Failed(Busy):
    """The server answered 500: its engine raised an error, and may or may not have outlived it."""


class Refused(UserError):
    """The server refused the request as it is written."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class Server:
    """One server, and how it has fared. Several threads may use it at once.

    Attributes:
        url: Its address.
        seconds: The time limit of a request.
        lock: Held while it recovers.
        failure: The last failure, until it has recovered from it.
        is_lost: Whether its recovery has been given up.
    """

    def __init__(self, url: str, seconds: float, key: str | None = None) -> None:
        self.url = url
        self.seconds = seconds
        self.lock = threading.Lock()
        self.failure: RunError | None = None
        self.is_lost = False
        self._client = HttpClient(key, _MOST_BYTES)

    def call(self, route: str, body: dict[str, Any] | None = None) -> Any:
        """POST `body`, or GET if there is none. Return the answer's JSON, or None if it is not."""
        seconds = self.seconds
        if body is None or body.get("logprobs"):  # only sampling and loading may take long
            seconds = min(seconds, _QUICK_CALL_SECONDS)
        address = self.url.rstrip("/").removesuffix("/v1") + route
        try:
            reply = self._client.request(address, body, seconds)
        except TimedOut as error:
            raise Unavailable(f"{self.url} {error} (vllm.timeout_seconds)") from None
        except NoReply as error:
            raise Unavailable(f"{self.url} {error}") from None
        if reply.status != HTTPStatus.OK:
            raise self._error(route, reply)
        try:
            return reply.json()
        except ValueError:
            return None

    @cached_property
    def settings(self) -> dict[str, Any]:
        """Its config's sections and its variables. Only a server in development mode tells them."""
        with suppress(RunError, LookupError, TypeError):
            info = self.call("/server_info?config_format=json")
            return _DEFAULT_LIMITS | dict(info["vllm_config"]) | dict(info["vllm_env"])
        return _DEFAULT_LIMITS

    def models(self) -> list[dict[str, Any]]:
        """Return the base model, followed by its adapters."""
        try:
            models = self.call("/v1/models")["data"]
            return sorted(models, key=lambda model: model.get("parent") is not None)
        except (LookupError, TypeError, AttributeError):
            raise UserError(f"{self.url} lists no models. Name a vLLM server.") from None

    def choices(self, prompts: list[list[int]], body: dict[str, Any]) -> list[dict[str, Any]]:
        """Return a choice for each prompt, in as many requests as the server's limit takes."""
        size = self.settings["VLLM_MAX_COMPLETION_PROMPTS"]
        choices = []
        for start in range(0, len(prompts), size):
            part = prompts[start : start + size]
            reply = self.call("/v1/completions", PLAIN_SAMPLING | body | {"prompt": part})
            try:
                by_index = {choice["index"]: choice for choice in reply["choices"]}
                choices += [by_index[index] for index in range(len(part))]
            except (LookupError, TypeError):
                raise Unavailable(f"{self.url} left out choices: {str(reply)[:200]}") from None
        return choices

    def complete(
        self, model: str, prompts: list[list[int]], **settings: Any
    ) -> list[tuple[list[int], dict[str, Any]]]:
        """Return, for each prompt, the sampled ids and their `logprobs` object."""
        choices = self.choices(prompts, _TOKEN_IDS | {"model": model} | settings)
        with suppress(LookupError, TypeError):
            completions = [(choice["token_ids"], choice["logprobs"]) for choice in choices]
            if all(0 < len(ids) == len(each["token_logprobs"]) for ids, each in completions):
                return completions
        raise Unavailable(f"{self.url} gave no token ids with log-probs: {str(choices)[:200]}")

    def _error(self, route: str, reply: Reply) -> RunError:
        cause = reply.text
        with suppress(ValueError, LookupError, TypeError):
            cause = str(reply.json()["error"]["message"])
        message = f"{self.url} answered {route} with {reply.status}: {cause[:500]}"
        error: Unavailable
        if reply.status == HTTPStatus.TOO_MANY_REQUESTS:
            error = Busy(message)
        elif reply.status == HTTPStatus.INTERNAL_SERVER_ERROR:
            error = Failed(message)
        elif reply.status > HTTPStatus.INTERNAL_SERVER_ERROR:
            error = Unavailable(message)
        else:
            return Refused(message, reply.status)
        error.retry_after = reply.retry_after
        return error


@dataclass
class ServerPool:
    """The run's servers, and the policy for their failures.

    Attributes:
        servers: The servers.
        retries: How often a request, and the recovery after its failure, is tried again.
        restore: Makes a server serve the current weights after the given failure.
        world: Tells when a signal has asked the run to stop.
    """

    servers: list[Server]
    retries: int
    restore: Callable[[Server, RunError], None]
    world: World

    def with_retries(self, server: Server, request: Callable[[], T]) -> T:
        """Return a request's result. After any failure, none is sent until the server recovers."""

        def attempt() -> T:
            with server.lock:
                if server.failure is not None:
                    self._recover(server)
            try:
                return request()
            except Unavailable as error:
                server.failure = error
                raise
            except Refused as error:
                # A server that has restarted answers 404 for our adapter.
                if error.status != 404:
                    raise
                server.failure = error
                raise Unavailable(str(error)) from None

        try:
            return self._retry(attempt)
        except Unavailable as error:
            raise RunError(
                f"{error} ({self.retries + 1} tries). Look at its log, then repeat the command."
            ) from None

    def on_each(self, job: Callable[[Server], None]) -> None:
        """Run a job for all servers side by side, with retries. A signal gives it up."""
        futures = [
            in_background(partial(self.with_retries, server, partial(job, server)))
            for server in self.servers
        ]
        while wait(futures, _POLL_SECONDS).not_done:
            if self.world.stop_signal:
                raise Interrupted(self.world.stop_signal)
        for future in futures:
            future.result()

    def _recover(self, server: Server) -> None:
        """One thread waits for the server on behalf of all, so they share its tries."""

        def attempt() -> None:
            assert server.failure is not None
            try:
                self.restore(server, server.failure)
            except (Unavailable, Refused) as error:
                server.failure = error
                raise Unavailable(str(error)) from None

        if not server.is_lost:
            try:
                self._retry(attempt)
            except Unavailable:
                server.is_lost = True
        if server.is_lost:
            raise RunError(
                f"{server.failure}, and did not recover. Start it again, then repeat the command."
            )
        server.failure = None

    def _retry(self, attempt: Callable[[], T]) -> T:
        return with_retries(
            attempt, self.retries, _LONGEST_PAUSE_SECONDS, lambda: bool(self.world.stop_signal)
        )
