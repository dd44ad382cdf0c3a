"""Requests to one server."""

import threading
from dataclasses import dataclass, field
from typing import Any

import requests

from rlhf.errors import RunError, UserError

# vLLM fills in whatever a request leaves out from the checkpoint's generation config.
_PLAIN_SAMPLING = {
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
    "return_token_ids": True,
    "return_tokens_as_token_ids": True,
}


class Unavailable(RunError):
    """Another try may succeed."""


class Busy(Unavailable):
    """It answered, so it has not just restarted."""


class Refused(UserError):
    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


@dataclass
class Server:
    url: str
    seconds: float
    key: str | None = field(default=None, repr=False)
    lock: threading.Lock = field(default_factory=threading.Lock)  # held while it recovers
    failure: RunError | None = None  # until it has recovered
    recoveries: int = 0  # tries since then

    def call(self, route: str, body: dict[str, Any] | None = None) -> Any:
        """A GET without `body`. None for an answer that is not JSON."""
        # Only sampling and loading may take long.
        seconds = min(self.seconds, 60) if body is None or body.get("logprobs") else self.seconds
        try:
            reply = requests.request(
                "GET" if body is None else "POST",
                self.url.rstrip("/").removesuffix("/v1") + route,
                json=body,
                headers={"Authorization": f"Bearer {self.key}"} if self.key else {},
                timeout=seconds,
                allow_redirects=False,
            )
        except requests.Timeout:
            raise Unavailable(
                f"{self.url} gave no answer within {seconds:g} seconds (vllm.timeout_seconds)"
            ) from None
        except requests.RequestException as error:
            raise Unavailable(f"{self.url} could not be reached ({type(error).__name__})") from None
        if reply.status_code != 200:
            text = reply.text.replace(self.key, "[key]") if self.key else reply.text
            message = f"{self.url} answered {route} with {reply.status_code}: {text[:300]}"
            if reply.status_code == 429 or reply.status_code >= 500:
                raise (Busy if reply.status_code in (429, 500) else Unavailable)(message)
            raise Refused(message, reply.status_code)
        try:
            return reply.json()
        except ValueError:
            return None

    def models(self) -> list[dict[str, Any]]:
        """The base model, then its adapters."""
        try:
            return sorted(
                self.call("/v1/models")["data"], key=lambda model: model.get("parent") is not None
            )
        except (LookupError, TypeError, AttributeError):
            raise UserError(
                f"{self.url} lists no models. vllm.urls must name vLLM servers."
            ) from None

    def complete(
        self, model: str, prompts: list[list[int]], **settings: Any
    ) -> list[tuple[list[int], dict[str, Any]]]:
        """For each prompt, the sampled ids and their `logprobs` object."""
        reply = self.call(
            "/v1/completions", _PLAIN_SAMPLING | {"model": model, "prompt": prompts} | settings
        )
        try:
            choices = sorted(reply["choices"], key=lambda choice: choice["index"])
            found = [(choice["token_ids"], choice["logprobs"]) for choice in choices]
            if len(found) == len(prompts) and all(
                0 < len(ids) == len(of["token_logprobs"]) for ids, of in found
            ):
                return found
        except (LookupError, TypeError):
            pass
        raise Unavailable(f"{self.url} gave no token ids with their log-probs: {str(reply)[:200]}")
