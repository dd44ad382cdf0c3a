"""One normal form for chat messages, whatever a file's spelling.

A message has a `role` and text as its `content`. An assistant's may add `reasoning_content`,
`tool_calls` in OpenAI's shape, and a `weight`. Any other key is passed on to the chat template,
and is reported if the template does not read it.

A message with images has a mark in its text for each, and lists them under `images`. An image that
the row's image column holds is listed as None, or as its index in that column.
"""

import json
from decimal import Decimal
from typing import Any

from rlhf.data.columns import plain_name
from rlhf.data.image_store import IMAGE_MARK

Message = dict[str, Any]
Messages = list[Message]
Content = str | Messages

_ROLES = ("system", "developer", "user", "assistant", "tool")
_ROLE_ALIASES = {
    "human": "user",
    "gpt": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "observation": "tool",
    "function": "tool",
}
_KEY_ALIASES = {
    "from": "role",
    "value": "content",
    "thinking": "reasoning_content",
    "reasoning": "reasoning_content",
    "loss_weight": "weight",
    "loss": "weight",
    "train": "weight",
    "training": "weight",
    "step_loss_mask": "weight",
}
# The keys that we read, and those that only tell which call or speaker a message belongs to.
KNOWN_KEYS = frozenset(
    {"role", "content", "reasoning_content", "tool_calls", "weight", "images"}
    | {"name", "id", "tool_call_id"}
)
_IMAGE_PARTS = ("image", "image_url", "input_image")
_IMAGE_KEYS = ("image", "image_url", "path", "url", "value", "index")


class MessageError(ValueError):
    """A message cannot be read. The text completes a sentence that names the message."""


def normalize_message(raw: dict[str, Any]) -> Message:
    """Return a message in the normal form, from that of OpenAI, ShareGPT or LLaMA-Factory."""
    message = {plain_name(key): value for key, value in raw.items() if value is not None}
    for alias, key in _KEY_ALIASES.items():
        if alias not in message:
            continue
        value = message.pop(alias)
        # `from` and `role` may spell one speaker in two ways.
        if key == "role" or message.get(key, "") == "":
            message[key] = value
        elif value not in ("", message[key]):
            raise MessageError(f"has both {key} and {alias}, which differ. Remove one.")

    role = str(message.get("role")).strip().lower()
    message["role"] = _ROLE_ALIASES.get(role, role)
    if message["role"] not in _ROLES:
        raise MessageError(f"needs a role of: {', '.join([*_ROLES, *_ROLE_ALIASES])}.")

    if role == "function_call":
        message["tool_calls"] = message.pop("content", None)
    elif "function_call" in message:
        legacy_call = message.pop("function_call")
        message["tool_calls"] = message.get("tool_calls") or legacy_call
    if "tool_calls" in message:
        message["tool_calls"] = _normalize_calls(message["tool_calls"])
    if "tool_calls" in message or "reasoning_content" in message:
        message.setdefault("content", "")

    message["content"] = number_as_text(message.get("content"))
    if isinstance(message["content"], list):
        _merge_parts(message)
    if not isinstance(message["content"], str):
        raise MessageError("needs text under `content` or `value`.")
    if not isinstance(message.get("images", []), list):
        raise MessageError("must have a list under `images`.")
    if message.get("images") and IMAGE_MARK not in message["content"]:
        message["content"] = IMAGE_MARK * len(message["images"]) + message["content"]
    if not isinstance(message.get("reasoning_content", ""), str):
        raise MessageError("has a thought that is not text.")
    if not isinstance(message.get("weight", 1), int | float):
        raise MessageError("has a weight that is not a number. Use 0 or 1, or false or true.")
    return message


def _merge_parts(message: Message) -> None:
    """Replace a list of parts by its text, and move all the rest to keys of its own."""
    parts = message["content"]
    message["content"] = ""
    for part in parts:
        if isinstance(part, str):
            part = {"type": "text", "text": part}
        if not isinstance(part, dict):
            raise MessageError("has a part that is neither text nor an object.")
        kind = part.get("type")
        if kind in _IMAGE_PARTS:
            message["content"] += IMAGE_MARK
            message["images"] = [*message.get("images", []), _image_of(part)]
            continue
        values = [part.get(key) for key in ("text", "value", "content", str(kind))]
        value = number_as_text(next((item for item in values if item is not None), None))

        if kind == "tool_call":
            message["tool_calls"] = [*message.get("tool_calls", []), *_normalize_calls(value)]
        elif kind not in ("text", "input_text", "output_text", "reasoning", "thinking"):
            raise MessageError(
                f"has a part of type {kind}. Only text, images, thoughts and calls are read."
            )
        elif not isinstance(value, str):
            raise MessageError(f"has a {kind} part with no words under `text` or `value`.")
        elif kind in ("reasoning", "thinking"):
            message["reasoning_content"] = message.get("reasoning_content", "") + value
        else:
            message["content"] += value


def _image_of(part: dict[str, Any]) -> Any:
    if part.get("base64"):
        return f"data:;base64,{str(part['base64']).rpartition(',')[2]}"
    return next((part[key] for key in _IMAGE_KEYS if part.get(key) is not None), None)


def _normalize_calls(value: Any) -> list[dict[str, Any]]:
    """Read one call or a list of them, as objects or as JSON text."""
    if value == "":
        return []
    value = parse_json(value)
    calls = []
    for call in value if isinstance(value, list) else [value]:
        if isinstance(call, dict) and "function" not in call:
            bare = {key: item for key, item in call.items() if key not in ("id", "type")}
            identifier = {"id": call["id"]} if "id" in call else {}
            call = {"type": "function", "function": bare} | identifier
        function = call["function"] if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise MessageError('has a call that is not like {"name": ..., "arguments": {...}}.')
        if function.get("arguments") is None:
            call = call | {"function": function | {"arguments": function.get("parameters", {})}}
        calls.append(call)
    return calls


def split_thought(message: Message) -> tuple[str, str]:
    """Return a message's thought and its answer, wherever it keeps the thought."""
    inline_thought, _, answer = message["content"].rpartition("</think>")
    thought = message.get("reasoning_content") or inline_thought.rpartition("<think>")[2]
    return thought.strip(), answer.strip()


def ends_in_prefill(prompt: Messages) -> bool:
    """Whether a prompt's last message is the start of the reply."""
    return prompt[-1]["role"] == "assistant" and not prompt[-1].get("tool_calls")


def continue_prefill(prompt: Messages, reply: Messages) -> Messages:
    """Return the whole exchange, in which the reply completes the prompt's last message."""
    prefill = prompt[-1]
    whole = prefill | reply[0] | {"content": prefill["content"] + reply[0]["content"]}
    return [*prompt[:-1], whole, *reply[1:]]


def without_nulls(value: Any) -> Any:
    """Remove the keys whose value is null, at any depth."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [without_nulls(item) for item in value]
    return value


def parse_json(value: Any) -> Any:
    """Return what a text spells in JSON. Any other value is returned as it is."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def number_as_text(value: Any) -> Any:
    """Return a number as it would have been typed: 18.0 is "18", and 1e-05 is "0.00001"."""
    if type(value) not in (int, float, Decimal) or value != value:
        return value
    digits = format(Decimal(str(value)), "f")
    return digits.rstrip("0").rstrip(".") if "." in digits else digits
