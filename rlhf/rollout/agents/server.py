"""The address that agents call. It checks keys, notes who has hung up, and knows no tokens."""

import asyncio
import json
import os
import secrets
import socket
import sys
import threading
import urllib.request
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from uvicorn.protocols.http.h11_impl import H11Protocol

from rlhf.rollout.agents.completions import Completion
from rlhf.rollout.agents.request import MODEL, Answer, ApiError, ChatRequest, Delivery, Json
from rlhf.rollout.agents.responses import ResponseCall, Stored

MAX_REQUEST_BYTES = 4 * 2**20
_HOST = "127.0.0.1"
_SHUTDOWN_SECONDS = 1
# Longer than the clients keep a connection, so that none is closed just as it is used again.
_KEEP_ALIVE_SECONDS = 60

Submit = Callable[[ChatRequest, Delivery], Future[Answer]]


class Access(NamedTuple):
    """What one episode's agent is given to call the policy with."""

    base_url: str
    api_key: str


class _Grant(NamedTuple):
    episode_id: str
    submit: Submit
    on_refusal: Callable[[ApiError], None]
    stored: Stored


def invalid_key() -> ApiError:
    """Return the refusal of a key that is wrong, or whose episode is over."""
    message = "The API key is not that of this address, or its episode has ended."
    return ApiError(401, "invalid_api_key", message)


def keep_calls_at_home() -> None:
    """Change the defaults by which an agent's client would send calls or keys off this machine."""
    # The Agents SDK uploads each run to OpenAI. It reads its variable once, and may have done so.
    is_untraced = os.environ.setdefault("OPENAI_AGENTS_DISABLE_TRACING", "1") == "1"
    if is_untraced and hasattr(sdk := sys.modules.get("agents"), "set_tracing_disabled"):
        sdk.set_tracing_disabled(True)  # type: ignore[union-attr]
    # Clients use a proxy even for loopback.
    proxies = urllib.request.getproxies()
    if proxies.keys() & {"http", "all"} and not urllib.request.proxy_bypass(_HOST):
        os.environ["no_proxy"] = ",".join(filter(None, [proxies.get("no"), _HOST]))


class _Connection(H11Protocol):
    """Marks the last answer as lost if the client hangs up before it has read all of it."""

    def eof_received(self) -> None:
        self._note_hang_up(None)  # What is written from now on is dropped without an error.

    def connection_lost(self, exc: Exception | None) -> None:
        self._note_hang_up(exc)
        super().connection_lost(exc)

    def _note_hang_up(self, exc: Exception | None) -> None:
        if self.cycle is not None:
            # TCP resets a connection that is closed with bytes unread, or still on their way.
            ours = self.transport.get_extra_info("socket")
            was_reset = exc is not None or ours.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
            if was_reset or not self.cycle.response_complete:
                _delivery(self.scope).is_lost = True


def _delivery(scope: Any) -> Delivery:
    return scope.setdefault("rlhf.delivery", Delivery())


class AgentServer:
    """Serves a free port on loopback from a thread of its own, until it is closed."""

    def __init__(self) -> None:
        self._grants: dict[str, _Grant] = {}  # by key
        app = Starlette(
            routes=[
                Route("/{episode_id}/v1/chat/completions", self._call, methods=["POST"]),
                Route("/{episode_id}/v1/responses", self._call, methods=["POST"]),
                Route("/{episode_id}/v1/models", self._models),
                Route("/{episode_id}/v1/models/{name:path}", self._models),
            ],
            exception_handlers={
                ApiError: self._refuse,
                HTTPException: self._refuse,
                ClientDisconnect: lambda *_: Response(status_code=400),
            },
        )
        config = uvicorn.Config(
            app,
            http=_Connection,
            log_config=None,
            access_log=False,
            lifespan="off",
            ws="none",
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
        )
        self._server = uvicorn.Server(config)
        # The socket listens already, so a call that comes before the thread is up just waits.
        listener = socket.create_server((_HOST, 0), backlog=config.backlog)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._port = listener.getsockname()[1]
        self._loop = asyncio.SelectorEventLoop()
        self._thread = threading.Thread(target=self._serve, args=[listener], daemon=True)
        self._thread.start()

    def _serve(self, listener: socket.socket) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._server.serve([listener]))

    def grant(self, submit: Submit, on_refusal: Callable[[ApiError], None]) -> Access:
        """Make an address and a key whose requests go to `submit`, in the server's thread."""
        episode_id = secrets.token_hex(8)
        key = f"sk-{secrets.token_hex(24)}"
        self._grants[key] = _Grant(episode_id, submit, on_refusal, {})
        return Access(f"http://{_HOST}:{self._port}/{episode_id}/v1", key)

    def revoke(self, access: Access) -> None:
        """Refuse the key from now on."""
        self._grants.pop(access.api_key, None)

    def after_hang_ups(self, then: Callable[[], None]) -> None:
        """Call a function in the server's thread, once it knows of all who have hung up so far."""
        # The loop takes one turn to see a closed socket, and another to tell its protocol.
        for _ in range(3):
            then = partial(self._loop.call_soon, then)  # type: ignore[assignment]
        self._loop.call_soon_threadsafe(then)

    def close(self) -> None:
        """Stop listening, and end the thread."""
        self._server.should_exit = True
        self._thread.join()

    def _grant_of(self, request: Request) -> _Grant | None:
        return self._grants.get(request.headers.get("authorization", "").removeprefix("Bearer "))

    def _authorize(self, request: Request) -> _Grant:
        grant = self._grant_of(request)
        if grant is None or grant.episode_id != request.path_params["episode_id"]:
            raise invalid_key()
        return grant

    async def _models(self, request: Request) -> Response:
        self._authorize(request)
        name = request.path_params.get("name")
        model = {"id": name or MODEL, "object": "model", "created": 0, "owned_by": "rlhf"}
        return _send(model if name else {"object": "list", "data": [model]})

    async def _call(self, request: Request) -> Response:
        grant = self._authorize(request)
        content = await _read_body(request)
        is_chat = request.url.path.endswith("completions")
        call = Completion(content) if is_chat else ResponseCall(content, grant.stored)
        delivery = _delivery(request.scope)
        delivery.is_retry = request.headers.get("x-stainless-retry-count", "0") != "0"
        return _send(call.reply(await asyncio.wrap_future(grant.submit(call.request, delivery))))

    async def _refuse(self, request: Request, error: Any) -> Response:
        if isinstance(error, HTTPException):
            message = "Only POST /chat/completions, POST /responses and GET /models are served."
            error = ApiError(error.status_code, "unknown_url", message)
        if grant := self._grant_of(request):
            grant.on_refusal(error)
        return _send(error.body, error.status)


async def _read_body(request: Request) -> bytes:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_REQUEST_BYTES:
            message = f"A request may have {MAX_REQUEST_BYTES:,} bytes at most."
            raise ApiError(413, "request_too_large", message)
    return bytes(body)


def _send(body: Json | str, status: int = 200) -> Response:
    if isinstance(body, str):
        return Response(body, media_type="text/event-stream")
    # OpenAI's clients read this header. No refusal of ours would go away on a second try.
    headers = {"x-should-retry": "false"}
    return Response(json.dumps(body), status, headers, media_type="application/json")
