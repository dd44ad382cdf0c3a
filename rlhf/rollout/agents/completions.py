"""OpenAI's chat completions: from a body to a request, and from an answer to a body."""

import json
import time
from typing import Annotated, Any, Literal

from openai.types.chat import ChatCompletionFunctionTool, ChatCompletionNamedToolChoiceParam
from openai.types.shared import (
    ResponseFormatJSONObject,
    ResponseFormatJSONSchema,
    ResponseFormatText,
)
from pydantic import Field

from rlhf.data.messages import Message, MessageError, normalize_message
from rlhf.rollout.agents.request import (
    MODEL,
    Answer,
    Body,
    ChatRequest,
    Json,
    invalid,
    unsupported,
)

# Training needs samples of the policy at the run's own settings, so these are not obeyed.
_OVERRIDDEN = ("temperature", "top_p", "top_k")
# These tell a provider how to bill or store a call, or are hints to its own models.
_IRRELEVANT = (
    "model",
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "verbosity",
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
    "background": False,
    "truncation": "disabled",
}

_Stop = Annotated[str, Field(min_length=1, max_length=256)]
_Format = ResponseFormatText | ResponseFormatJSONObject | ResponseFormatJSONSchema


class _Body(Body):
    messages: list[Json] = Field(min_length=1)
    tools: list[ChatCompletionFunctionTool] | None = None
    tool_choice: Literal["auto", "none", "required"] | ChatCompletionNamedToolChoiceParam | None = (
        None
    )
    parallel_tool_calls: bool | None = None
    response_format: Annotated[_Format, Field(discriminator="type")] | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: Json | None = None
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    stop: _Stop | Annotated[list[_Stop], Field(max_length=16)] | None = None
    seed: int | None = None
    stream: bool | None = None
    stream_options: Json | None = None


class Completion:
    """One call of `/chat/completions`. A faulty body raises an `ApiError`."""

    def __init__(self, content: bytes) -> None:
        body = self._body = _Body.read(content)
        others = {name: each for name, each in (body.model_extra or {}).items() if each is not None}
        for name, value in others.items():
            if name not in (*_OVERRIDDEN, *_IRRELEVANT) and value != _NEUTRAL_VALUES.get(name):
                raise unsupported(
                    name, f"The policy in training cannot honour {name}. Leave it out."
                )

        # A template shows the tools as they were written, with their keys in that order.
        tools = json.loads(content)["tools"] if body.tools else []
        max_tool_calls = 1 if body.parallel_tool_calls is False else None
        forced_tools: list[Json] = []
        if body.tool_choice not in (None, "auto", "none"):
            forced_tools = tools
            if isinstance(body.tool_choice, dict):
                name = body.tool_choice["function"]["name"]
                forced_tools = [tool for tool in tools if tool["function"]["name"] == name]
            if not forced_tools:
                raise invalid("tool_choice", "tool_choice asks for a tool that is not in tools.")

        schema: Json | None = None
        if isinstance(body.response_format, ResponseFormatJSONSchema):
            schema = body.response_format.json_schema.schema_ or {"type": "object"}
        elif isinstance(body.response_format, ResponseFormatJSONObject):
            schema = {"type": "object"}

        self.request = ChatRequest(
            messages=[_read_message(raw, index) for index, raw in enumerate(body.messages)],
            tools=tools,
            max_tool_calls=max_tool_calls if tools and body.tool_choice != "none" else 0,
            forced_tools=forced_tools,
            schema=schema,
            reasoning_effort=body.reasoning_effort,
            template_kwargs=body.chat_template_kwargs or {},
            wants_bare_answer=schema is not None,
            max_tokens=body.max_completion_tokens or body.max_tokens,
            stop=[body.stop] if isinstance(body.stop, str) else body.stop or [],
            seed=body.seed,
            overridden=[name for name in _OVERRIDDEN if name in others],
        )

    def reply(self, answer: Answer) -> Json | str:
        """Return the body of the answer, or all of its server-sent events."""
        message = dict(answer.message)
        finish_reason = "length" if answer.is_cut_off else "stop"
        if calls := message.get("tool_calls"):
            finish_reason = "tool_calls"
            message["content"] = message["content"] or None
        usage = {
            "prompt_tokens": answer.prompt_tokens,
            "completion_tokens": answer.completion_tokens,
            "total_tokens": answer.prompt_tokens + answer.completion_tokens,
        }
        envelope = {"id": f"chatcmpl-{answer.id}", "created": int(time.time()), "model": MODEL}
        if not self._body.stream:
            choice = {"index": 0, "message": message, "finish_reason": finish_reason}
            return envelope | {"object": "chat.completion", "choices": [choice], "usage": usage}

        if calls:
            message["tool_calls"] = [call | {"index": index} for index, call in enumerate(calls)]
        chunks: list[dict[str, Any]] = [
            {"choices": [{"index": 0, "delta": message, "finish_reason": None}]},
            {"choices": [{"index": 0, "delta": {}, "finish_reason": finish_reason}]},
        ]
        if (self._body.stream_options or {}).get("include_usage"):
            chunks.append({"choices": [], "usage": usage})
        events = [json.dumps(envelope | {"object": "chat.completion.chunk"} | c) for c in chunks]
        return "".join(f"data: {event}\n\n" for event in [*events, "[DONE]"])


def _read_message(raw: Json, index: int) -> Message:
    if raw.get("role") == "assistant" and raw.get("content") is None:
        raw = raw | {"content": ""}
    try:
        message = normalize_message(raw)
        if message.get("images"):
            raise MessageError("has an image, and an agent's calls may hold only text.")
    except MessageError as error:
        raise invalid("messages", f"messages[{index}] {error}") from None
    if not message.get("tool_calls"):
        message.pop("tool_calls", None)  # Some templates take an empty list for a call.
    return message
