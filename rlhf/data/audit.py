"""Check that each row reaches the model as it is written, and stop at one that does not.

Each `audit_` function yields notices: sentences that say what is amiss and how to mend it.
"""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

from rlhf.config.schema import DataConfig
from rlhf.data.chat import TooLong, UnknownToken
from rlhf.data.image_store import IMAGE_MARK
from rlhf.data.messages import KNOWN_KEYS, Message, Messages, parse_json, split_thought
from rlhf.data.schemas import Fields, Loss

T = TypeVar("T")
Encoder = Callable[[list[Fields], DataConfig], list[T]]

# A text that is too long is dropped. One of this size is more likely a fault in its file.
_SUSPECT_CHARACTERS = 2**20
_FIX = "Set data.chat_template to a template that keeps it."
# These are read by transformers, so a template need not name them.
_GENERAL_OPTIONS = ("tools", "add_generation_prompt", "continue_final_message", "chat_template")

NO_STOP = (
    "the chat template ends a reply with no stop token, so only the last reply teaches the model "
    "to stop. Set data.chat_template to a template that ends each with the EOS."
)


class _Untokenized(NamedTuple):
    """Stands for a row of which it is only known that it is too long."""

    size: int


def checked(encode: Encoder[T], max_tokens: int | None) -> Encoder[T]:
    """Return an encoder for a data set, whose rows of more than `max_tokens` will be dropped.

    It stops at a `Loss` in any other row, and does not tokenize a row that is far too long.
    """

    def encode_checked(rows: list[Fields], data: DataConfig) -> list[Any]:
        for row in rows:
            row.max_tokens = max_tokens
        try:
            items: list[Any] = encode(rows, data)
        except (TooLong, UnknownToken) as error:
            if len(rows) > 1:  # Find out which row it is.
                return [encode_checked([row], data)[0] for row in rows]
            if isinstance(error, UnknownToken):
                raise rows[0].fault(f"it holds {error.token}") from None
            if data.strict and error.characters > _SUSPECT_CHARACTERS:
                raise rows[0].fault(
                    f"it has {error.characters:,} characters, and there is room for {max_tokens} "
                    "tokens. Remove the row, or set data.strict=false, which drops such rows."
                ) from None
            return [_Untokenized(error.least_tokens)]

        for row, item in zip(rows, items, strict=True):
            losses = sorted(notice for notice in row.notices if isinstance(notice, Loss))
            if losses and data.strict and (max_tokens is None or item.size <= max_tokens):
                raise row.fault(f"{losses[0]} To go on all the same, set data.strict=false.")
        return items

    return encode_checked


def audit_keys(messages: Messages, template: str) -> Iterator[str]:
    """Report the keys that neither we nor the template read."""
    for message in messages:
        for key in message.keys() - KNOWN_KEYS:
            value = message[key]
            is_empty = isinstance(value, str | list | dict) and not value
            if is_empty or re.search(rf"""[.'"]{re.escape(key)}\b""", template):
                continue
            if message["role"] == "assistant" and type(value) in (bool, int) and value in (0, 1):
                yield Loss(
                    f"a reply has the flag {key!r}, which is not read. If it says whether to "
                    "train on the reply, write weight: 0 or 1 in its place."
                )
            else:
                yield f"a message has the key {key!r}, which is not read."


def audit_context(messages: Messages, text: str) -> Iterator[str]:
    """Check messages that the model only reads. It is usual to leave their thoughts out."""
    for message in messages:
        role = message["role"]
        content = split_thought(message)[1] if role == "assistant" else message["content"]
        if not all(_is_shown(piece, text) for piece in content.split(IMAGE_MARK)):
            yield Loss(f"the chat template drops or rewrites a message of the role {role}. {_FIX}")
        yield from _audit_calls(message, text)


def audit_reply(message: Message, trained_text: str, is_last: bool) -> Iterator[str]:
    """Check the thought and the calls of a reply against the text that is trained for it."""
    thought, _ = split_thought(message)
    if not _is_shown(thought, trained_text):
        if is_last:
            yield Loss(f"the chat template drops the reply's thought, so it is not trained. {_FIX}")
        else:
            yield Loss(
                "the chat template drops the thought of an earlier reply, so it is not trained. "
                "Give that reply a row that ends with it, or set data.chat_template."
            )
    yield from _audit_calls(message, trained_text)
    if message.get("weight", 1) != 1:
        yield Loss("a message's weight is neither 0 nor 1, and counts as 1. 0 leaves it out.")


def audit_options(options: dict[str, Any], template: str, text: str) -> Iterator[str]:
    """Check that a template shows the tools, and reads each option that it is given."""
    for tool in options.get("tools") or []:
        function = tool.get("function") or tool
        if isinstance(function, dict) and not _is_shown(str(function.get("name", "")), text):
            yield Loss(
                "the chat template drops the description of a tool. Describe the tool, and how to "
                "call it, in a system message or data.system_prompt, or set data.chat_template."
            )
    for name in options:
        if name not in _GENERAL_OPTIONS and name not in template:
            yield (
                f"the chat template has no option {name}, so it has no effect. Check its spelling "
                "in chat_template_kwargs."
            )


def _audit_calls(message: Message, text: str) -> Iterator[str]:
    for call in message.get("tool_calls", []):
        function = call["function"]
        arguments = parse_json(function["arguments"])
        if not _is_shown(function["name"], text):
            yield Loss(f"the chat template drops a tool call. {_FIX}")
        elif not all(_is_shown(word, text) for word in _texts_in(arguments)):
            yield Loss(f"the chat template drops an argument of a tool call. {_FIX}")


def _texts_in(value: Any) -> Iterator[str]:
    """Yield the keys and the strings of a JSON value. Templates spell the rest in many ways."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from _texts_in([*value, *value.values()])
    elif isinstance(value, list):
        for item in value:
            yield from _texts_in(item)


def _is_shown(part: str, text: str) -> bool:
    """Whether a text holds a part, as it is or as the inside of a JSON string."""
    part = part.strip()
    return (
        part in text
        or json.dumps(part, ensure_ascii=False)[1:-1] in text
        or json.dumps(part)[1:-1] in text
    )
