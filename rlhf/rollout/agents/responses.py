"""OpenAI's Responses API. A call is put into the words of a chat completion, and served as one."""

import json
import time
from collections.abc import Iterator
from typing import Annotated, Literal

from openai.types.responses import (
    FunctionTool,
    ResponseFunctionToolCall,
    ResponseReasoningItem,
    ResponseTextConfig,
    ToolChoiceFunction,
)
from openai.types.shared import Reasoning
from pydantic import Field

from rlhf.data.messages import Message, Messages
from rlhf.rollout.agents.completions import Completion
from rlhf.rollout.agents.request import MODEL, Answer, ApiError, Body, Json, invalid, unsupported

# An episode's items by id. That of a response stands for all of its input and output.
Stored = dict[str, list[Json]]

_SHOWN = ("name", "description", "parameters")  # of a tool, in the order that templates know


class _Body(Body):
    input: str | Annotated[list[Json], Field(min_length=1)]
    instructions: str | None = None
    previous_response_id: str | None = None
    tools: list[FunctionTool] | None = None
    tool_choice: Literal["auto", "none", "required"] | ToolChoiceFunction | None = None
    text: ResponseTextConfig | None = None
    reasoning: Reasoning | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    include: list[str] | None = None
    stream: bool | None = None


class ResponseCall:
    """One call of `/responses`. A faulty body raises an `ApiError`."""

    def __init__(self, content: bytes, stored: Stored) -> None:
        body = self._body = _Body.read(content)
        self._stored = stored
        if any("logprobs" in name for name in body.include or []):
            raise unsupported("include", "The policy in training does not give its logprobs.")
        self._items: list[Json] = []
        if body.previous_response_id is not None:
            self._items += self._find(body.previous_response_id, "previous_response_id")
        is_text = isinstance(body.input, str)
        for item in [{"role": "user", "content": body.input}] if is_text else body.input:
            assert isinstance(item, dict)
            is_reference = item.get("type") == "item_reference" or item.keys() == {"id"}
            self._items += self._find(str(item.get("id")), "input") if is_reference else [item]

        chat: Json = (body.model_extra or {}) | {"max_tokens": body.max_output_tokens}
        try:
            chat["messages"] = _as_messages(self._items)
        except (ValueError, KeyError, TypeError) as error:
            raise invalid("input", f"An item of input cannot be read: {error}") from None
        if body.instructions:
            chat["messages"].insert(0, {"role": "system", "content": body.instructions})
        chat["tools"] = [
            {"type": "function", "function": {key: each[key] for key in _SHOWN if each[key]}}
            for each in map(dict, body.tools or [])
        ]
        chat["tool_choice"] = choice = body.tool_choice
        if isinstance(choice, ToolChoiceFunction):
            chat["tool_choice"] = {"type": "function", "function": {"name": choice.name}}
        if body.text and body.text.format:
            fields = body.text.format.model_dump(by_alias=True)
            chat["response_format"] = {"type": fields.pop("type"), "json_schema": fields}
        chat["reasoning_effort"] = body.reasoning and body.reasoning.effort
        self.request = Completion(json.dumps(chat).encode()).request._replace(
            wants_bare_answer=True
        )

    def _find(self, identifier: str, param: str) -> list[Json]:
        if identifier not in self._stored:
            code = "previous_response_not_found" if param != "input" else "invalid_value"
            raise ApiError(400, code, f"This episode has nothing with the id {identifier}.", param)
        return self._stored[identifier]

    def reply(self, answer: Answer) -> Json | str:
        """Return the body of the answer, or all of its server-sent events."""
        status = "incomplete" if answer.is_cut_off else "completed"
        output = _as_items(answer, status)
        response = self._body.model_dump(by_alias=True, exclude={"input", "include", "stream"})
        response |= {
            "id": f"resp_{answer.id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": MODEL,
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"} if answer.is_cut_off else None,
            "output": output,
            "tools": response["tools"] or [],
            "tool_choice": response["tool_choice"] or "auto",
            "parallel_tool_calls": self.request.max_tool_calls != 1,
            "usage": {
                "input_tokens": answer.prompt_tokens,
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens": answer.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": answer.prompt_tokens + answer.completion_tokens,
            },
        }
        self._stored |= {item["id"]: [item] for item in output}
        self._stored[response["id"]] = self._items + output
        if not self._body.stream:
            return response
        events = [
            {"type": f"response.{kind}", "sequence_number": number} | fields
            for number, (kind, fields) in enumerate(_events(response))
        ]
        return "".join(f"event: {each['type']}\ndata: {json.dumps(each)}\n\n" for each in events)


def _as_messages(items: list[Json]) -> Messages:
    """Join the items of each reply, which are its thought, its text and its calls, in a message."""
    messages: Messages = []

    def reply_without(*keys: str) -> Message:
        last = messages[-1] if messages else {}
        if last.get("role") != "assistant" or any(key in last for key in keys):
            messages.append({"role": "assistant"})
        return messages[-1]

    for item in items:
        kind = item.get("type") or "message"
        if kind == "reasoning":
            thought = ResponseReasoningItem.model_validate({"id": "", "summary": []} | item)
            text = "".join(part.text for part in thought.content or thought.summary)
            reply_without("reasoning_content", "content", "tool_calls")["reasoning_content"] = text
        elif kind == "function_call":
            call = ResponseFunctionToolCall.model_validate(item)
            function = {"name": call.name, "arguments": call.arguments}
            calls = reply_without().setdefault("tool_calls", [])
            calls.append({"id": call.call_id, "type": "function", "function": function})
        elif kind == "function_call_output":
            result = {"tool_call_id": item["call_id"], "content": item["output"]}
            messages.append({"role": "tool"} | result)
        elif kind != "message":
            raise unsupported("input", f"An item of the type {kind} cannot be shown to the policy.")
        elif item["role"] == "assistant":
            reply_without("content")["content"] = item["content"]
        else:
            messages.append({"role": item["role"], "content": item["content"]})
    return messages


def _as_items(answer: Answer, status: str) -> list[Json]:
    message = answer.message
    calls = message.get("tool_calls", [])
    items: list[Json] = []
    if thought := message.get("reasoning_content"):
        content = [{"type": "reasoning_text", "text": thought}]
        items.append({"type": "reasoning", "id": f"rs_{answer.id}", "summary": []})
        items[-1]["content"] = content
    if message["content"] or not calls:
        content = [{"type": "output_text", "text": message["content"], "annotations": []}]
        items.append({"type": "message", "id": f"msg_{answer.id}", "role": "assistant"})
        items[-1]["content"] = content
    for call in calls:
        ids = {"id": f"fc_{call['id']}", "call_id": call["id"]}
        items.append({"type": "function_call"} | ids | call["function"])
    return [item | {"status": status} for item in items]


def _events(response: Json) -> Iterator[tuple[str, Json]]:
    """Yield the kind and the fields of each event that streams a whole response."""
    begun: Json = {"status": "in_progress", "output": [], "usage": None, "incomplete_details": None}
    yield "created", {"response": response | begun}
    yield "in_progress", {"response": response | begun}
    for index, item in enumerate(response["output"]):
        place = {"output_index": index, "item_id": item["id"]}
        empty: Json = {"content": []} if "content" in item else {"arguments": ""}
        empty["status"] = "in_progress"
        yield "output_item.added", {"output_index": index, "item": item | empty}
        if "content" in item:
            (part,) = item["content"]
            place["content_index"] = 0
            yield "content_part.added", place | {"part": part | {"text": ""}}
            yield f"{part['type']}.delta", place | {"delta": part["text"], "logprobs": []}
            yield f"{part['type']}.done", place | {"text": part["text"], "logprobs": []}
            yield "content_part.done", place | {"part": part}
        else:
            call = {"name": item["name"], "arguments": item["arguments"]}
            yield "function_call_arguments.delta", place | {"delta": item["arguments"]}
            yield "function_call_arguments.done", place | call
        yield "output_item.done", {"output_index": index, "item": item}
    yield response["status"], {"response": response}
