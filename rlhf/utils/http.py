"""The HTTP client that reward servers, judges and vLLM share."""

import json
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from http.cookiejar import DefaultCookiePolicy
from typing import Any

import requests
from requests.adapters import HTTPAdapter

from rlhf.utils.retries import TransientError

_CHUNK_BYTES = 2**16
_KEPT_CONNECTIONS = 1024  # an upper bound: a connection is opened only when all others are busy


class NoReply(TransientError):
    """A request got no whole reply. The message completes a sentence about the server."""


class TimedOut(NoReply):
    """The server stayed silent for longer than the time limit."""


@dataclass(frozen=True)
class Reply:
    """What a server answered. The text never holds the key, so it is safe to quote.

    Attributes:
        retry_after: The seconds that it asked us to wait.
        is_transient: Whether another try may help, as OpenAI's client would decide.
    """

    status: int
    text: str
    retry_after: float
    is_transient: bool

    def json(self) -> Any:
        """Parse the text, or raise a `ValueError` if it is not JSON."""
        try:
            return json.loads(self.text)
        except RecursionError:
            raise ValueError("The JSON is nested too deeply.") from None


class HttpClient:
    """Sends JSON over connections that it keeps open. Several threads may use it at once.

    It follows no redirect, so the key and the text go only to the address that the user gave.
    """

    def __init__(self, key: str | None, most_bytes: int) -> None:
        self._key = key
        self._most_bytes = most_bytes
        self._session = requests.Session()
        # One request must not depend on another.
        self._session.cookies.set_policy(DefaultCookiePolicy(allowed_domains=[]))
        adapter = HTTPAdapter(pool_maxsize=_KEPT_CONNECTIONS)
        self._session.mount("http://", adapter)
        self._session.mount("https://", adapter)

    def request(self, url: str, body: dict[str, Any] | None, seconds: float) -> Reply:
        """POST `body`, or GET if there is none. Raise `NoReply` if no whole reply comes."""
        try:
            with self._session.request(
                "GET" if body is None else "POST",
                url,
                data=None if body is None else json.dumps(body, default=str),
                headers={"Content-Type": "application/json"},
                auth=self._sign,
                timeout=seconds,
                allow_redirects=False,
                stream=True,
            ) as response:
                text = self._read(response)
        except requests.Timeout:
            raise TimedOut(f"gave no answer within {seconds:g} seconds") from None
        except requests.RequestException as error:
            raise NoReply(f"could not be reached ({type(error).__name__})") from None
        status, headers = response.status_code, response.headers
        is_transient = {"true": True, "false": False}.get(
            headers.get("x-should-retry", ""), status in (408, 409, 429) or status >= 500
        )
        return Reply(status, self._hide_key(text), _retry_after(headers), is_transient)

    def _read(self, response: requests.Response) -> str:
        content = bytearray()
        for chunk in response.iter_content(_CHUNK_BYTES):
            content += chunk
            if len(content) > self._most_bytes:
                raise NoReply(f"answered with more than {self._most_bytes} bytes")
        return content.decode(errors="replace")

    def _hide_key(self, text: str) -> str:
        """Servers quote a key that they refuse, as it is or escaped as JSON."""
        if not self._key:
            return text
        escaped_key = json.dumps(self._key)[1:-1]
        return text.replace(self._key, "[key]").replace(escaped_key, "[key]")

    def _sign(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        if self._key:
            request.headers["Authorization"] = f"Bearer {self._key}"
        return request


def _retry_after(headers: Mapping[str, str]) -> float:
    """Servers give a pause in milliseconds, in seconds, or as the date of its end."""
    for name, per_second in (("retry-after-ms", 1000), ("retry-after", 1)):
        with suppress(KeyError, ValueError):
            return max(0.0, float(headers[name]) / per_second)
    with suppress(KeyError, ValueError, OverflowError):
        return max(0.0, parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time())
    return 0.0
