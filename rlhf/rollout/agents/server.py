"""OpenAI's chat completions API, which agents call. It checks requests, and knows no tokens."""

import asyncio
import json
import secrets
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Annotated, Any, Literal, NamedTuple

import uvicorn
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from rlhf.data.messages import Message, MessageError, Messages, normalize_message

MODEL = "policy"
MAX_REQUEST_BYTES = 4 * 2**20
_HOST = "127.0.0.1"
_SHUTDOWN_SECONDS = 1
# Longer than the clients keep a connection, so that none is closed just as it is used again.
_KEEP_ALIVE_SECONDS = 60

# Training needs samples of the policy at the run's own settings, so these are not obeyed.
_OVERRIDDEN = ("temperature", "top_p", "top_k")
# These tell a provider how to bill or store a call, and have no bearing on its reply.
_IRRELEVANT = (
    "model",
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_retention",
)
# These are taken only at the value that asks for nothing.
_NEUTRAL_VALUES = {
    "n": 1,
    "logprobs": False,
    "top_logprobs": 0,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "repetition_penalty": 1,
    "logit_bias": {},
    "modalities": ["text"],
    "response_format": {"type": "text"},
}

_Text = Annotated[str, Field(min_length=1, max_length=256)]


class ApiError(Exception):
    """A refusal, with the status and the code that OpenAI's clients know it by."""

    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.body = {
            "error": {
                "message": message,
                "type": "invalid_request_error",
                "param": param,
                "code": code,
            }
        }


class _Parameter(BaseModel):
    type: str | list[str] | None = None


class _Parameters(BaseModel):
    properties: dict[str, _Parameter | bool] = {}


class _Function(BaseModel):
    name: _Text
    parameters: _Parameters | None = None


class _Tool(BaseModel):
    type: Literal["function"]
    function: _Function


class _StreamOptions(BaseModel):
    include_usage: bool | None = None


class _Body(BaseModel):
    """The parameters that we obey. The others end up in `model_extra`."""

    model_config = ConfigDict(extra="allow", strict=True)

    messages: list[dict[str, Any]] = Field(min_length=1)
    tools: list[_Tool] | None = None
    tool_choice: Literal["auto", "none", "required"] | None = None
    parallel_tool_calls: bool | None = None
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    stop: _Text | Annotated[list[_Text], Field(max_length=16)] | None = None
    seed: int | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None


class ChatRequest(NamedTuple):
    """A checked request.

    Attributes:
        messages: The messages in their normal form.
        max_tool_calls: The most tool calls that the answer may hold. None sets no limit.
        overridden: The parameters that it sets, and that are not obeyed.
    """

    messages: Messages
    tools: list[dict[str, Any]]
    max_tool_calls: int | None
    max_tokens: int | None
    stop: list[str]
    seed: int | None
    stream: bool
    streams_usage: bool
    overridden: list[str]


class Answer(NamedTuple):
    """The policy's reply to a request."""

    id: str
    message: Message
    finish_reason: str
    prompt_tokens: int
    completion_tokens: int


def _read_request(content: bytes) -> ChatRequest:
    """Check the body of a request, or raise an `ApiError` that names the faulty parameter."""
    try:
        body = _Body.model_validate_json(content)
    except ValidationError as error:
        fault = error.errors()[0]
        param = str(fault["loc"][0]) if fault["loc"] else None
        message = f"{param or 'The body'}: {fault['msg']}."
        raise ApiError(400, "invalid_value", message, param) from None

    others = {name: value for name, value in (body.model_extra or {}).items() if value is not None}
    for name, value in others.items():
        if name not in (*_OVERRIDDEN, *_IRRELEVANT) and value != _NEUTRAL_VALUES.get(name):
            message = f"The policy in training cannot honour {name}. Leave it out."
            raise ApiError(400, "unsupported_parameter", message, name)
    overridden = [name for name in _OVERRIDDEN if name in others]
    if body.tool_choice == "required":
        overridden.append("tool_choice=required")

    max_tool_calls = None
    if not body.tools or body.tool_choice == "none":
        max_tool_calls = 0
    elif body.parallel_tool_calls is False:
        max_tool_calls = 1
    return ChatRequest(
        messages=[_read_message(raw, index) for index, raw in enumerate(body.messages)],
        # A template shows the tools as they were written, with their keys in that order.
        tools=json.loads(content)["tools"] if body.tools else [],
        max_tool_calls=max_tool_calls,
        max_tokens=body.max_completion_tokens or body.max_tokens,
        stop=[body.stop] if isinstance(body.stop, str) else body.stop or [],
        seed=body.seed,
        stream=bool(body.stream),
        streams_usage=bool(body.stream_options and body.stream_options.include_usage),
        overridden=overridden,
    )


def _read_message(raw: dict[str, Any], index: int) -> Message:
    if raw.get("role") == "assistant" and raw.get("content") is None:
        raw = raw | {"content": ""}
    try:
        message = normalize_message(raw)
        if message.get("images"):
            raise MessageError("has an image, and an agent's calls may hold only text.")
    except MessageError as error:
        raise ApiError(400, "invalid_value", f"messages[{index}] {error}", "messages") from None
    if not message.get("tool_calls"):
        message.pop("tool_calls", None)  # Some templates take an empty list for a call.
    return message


def _completion(answer: Answer) -> dict[str, Any]:
    """Return the body of the answer to a request that does not stream."""
    choice = {"index": 0, "message": _sent_message(answer), "finish_reason": answer.finish_reason}
    return _envelope(answer, "chat.completion") | {"choices": [choice], "usage": _usage(answer)}


def _event_stream(answer: Answer, with_usage: bool) -> str:
    """Return a whole answer as server-sent events."""
    delta = _sent_message(answer)
    if calls := delta.get("tool_calls"):
        delta["tool_calls"] = [call | {"index": index} for index, call in enumerate(calls)]
    chunks: list[dict[str, Any]] = [
        {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]},
        {"choices": [{"index": 0, "delta": {}, "finish_reason": answer.finish_reason}]},
    ]
    if with_usage:
        chunks.append({"choices": [], "usage": _usage(answer)})
    envelope = _envelope(answer, "chat.completion.chunk")
    events = [json.dumps(envelope | chunk) for chunk in chunks]
    return "".join(f"data: {event}\n\n" for event in [*events, "[DONE]"])


def _sent_message(answer: Answer) -> Message:
    message = dict(answer.message)
    if message.get("tool_calls") and not message["content"]:
        message["content"] = None
    return message


def _envelope(answer: Answer, kind: str) -> dict[str, Any]:
    return {"id": answer.id, "object": kind, "created": int(time.time()), "model": MODEL}


def _usage(answer: Answer) -> dict[str, int]:
    return {
        "prompt_tokens": answer.prompt_tokens,
        "completion_tokens": answer.completion_tokens,
        "total_tokens": answer.prompt_tokens + answer.completion_tokens,
    }


Submit = Callable[[ChatRequest], Future[Answer]]


class Access(NamedTuple):
    """What one episode's agent is given to call the policy with."""

    base_url: str
    api_key: str


class _Grant(NamedTuple):
    episode_id: str
    submit: Submit


def invalid_key() -> ApiError:
    """Return the refusal of a key that is wrong, or whose episode is over."""
    message = "The API key is not that of this address, or its episode has ended."
    return ApiError(401, "invalid_api_key", message)


class AgentServer:
    """Serves a free port on loopback from a thread of its own, until it is closed."""

    def __init__(self) -> None:
        self._grants: dict[str, _Grant] = {}  # by key
        app = Starlette(
            routes=[
                Route("/{episode_id}/v1/chat/completions", self._chat, methods=["POST"]),
                Route("/{episode_id}/v1/models", self._models),
            ],
            exception_handlers={
                ApiError: _refuse,
                HTTPException: _refuse_route,
                ClientDisconnect: lambda *_: Response(status_code=400),
            },
        )
        config = uvicorn.Config(
            app,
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
        self._thread = threading.Thread(target=self._server.run, args=[[listener]], daemon=True)
        self._thread.start()

    def grant(self, submit: Submit) -> Access:
        """Make an address and a key whose requests go to `submit`, in the server's thread."""
        episode_id = secrets.token_hex(8)
        key = f"sk-{secrets.token_hex(24)}"
        self._grants[key] = _Grant(episode_id, submit)
        return Access(f"http://{_HOST}:{self._port}/{episode_id}/v1", key)

    def revoke(self, access: Access) -> None:
        """Refuse the key from now on."""
        self._grants.pop(access.api_key, None)

    def close(self) -> None:
        """Stop listening, and end the thread."""
        self._server.should_exit = True
        self._thread.join()

    def _authorize(self, request: Request) -> _Grant:
        key = request.headers.get("authorization", "").removeprefix("Bearer ")
        grant = self._grants.get(key)
        if grant is None or grant.episode_id != request.path_params["episode_id"]:
            raise invalid_key()
        return grant

    async def _models(self, request: Request) -> Response:
        self._authorize(request)
        model = {"id": MODEL, "object": "model", "created": 0, "owned_by": "rlhf"}
        return _json({"object": "list", "data": [model]})

    async def _chat(self, request: Request) -> Response:
        grant = self._authorize(request)
        chat = _read_request(await _read_body(request))
        answer = await asyncio.wrap_future(grant.submit(chat))
        if chat.stream:
            events = _event_stream(answer, chat.streams_usage)
            return Response(events, media_type="text/event-stream")
        return _json(_completion(answer))


async def _read_body(request: Request) -> bytes:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_REQUEST_BYTES:
            message = f"A request may have {MAX_REQUEST_BYTES:,} bytes at most."
            raise ApiError(413, "request_too_large", message)
    return bytes(body)


def _json(body: dict[str, Any], status: int = 200) -> Response:
    # OpenAI's clients read this header. No refusal of ours would go away on a second try.
    headers = {"x-should-retry": "false"}
    return Response(json.dumps(body), status, headers, media_type="application/json")


async def _refuse(request: Request, error: Any) -> Response:
    return _json(error.body, error.status)


async def _refuse_route(request: Request, error: Any) -> Response:
    message = "Only POST /chat/completions and GET /models are served under an episode's base_url."
    return await _refuse(request, ApiError(error.status_code, "unknown_url", message))
