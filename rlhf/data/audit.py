"""Check that every part of a conversation comes through the chat template.

Each check returns notices: sentences that say what is lost and how to keep it.
"""

import json
from collections.abc import Iterator
from typing import Any

from rlhf.data.image_tokens import IMAGE_MARK
from rlhf.data.messages import Message, Messages, parse_json, split_thought

_FIX = "Set data.chat_template to a template that keeps it."
# These are read by transformers, so a template need not name them.
_GENERAL_OPTIONS = ("tools", "add_generation_prompt", "continue_final_message", "chat_template")

NO_STOP = (
    "the chat template ends a reply with no stop token, so only the last reply teaches the model "
    "to stop. Set data.chat_template to a template that ends each with the EOS."
)


def audit_context(messages: Messages, text: str) -> Iterator[str]:
    """Check messages that the model only reads. It is usual to leave their thoughts out."""
    for message in messages:
        role = message["role"]
        content = split_thought(message)[1] if role == "assistant" else message["content"]
        if not all(_is_shown(piece, text) for piece in content.split(IMAGE_MARK)):
            yield f"the chat template drops or rewrites a message of the role {role}. {_FIX}"
        yield from _audit_calls(message, text)


def audit_reply(message: Message, trained_text: str, is_last: bool) -> Iterator[str]:
    """Check the thought and the calls of a reply against the text that is trained for it."""
    thought, _ = split_thought(message)
    if not _is_shown(thought, trained_text):
        if is_last:
            yield f"the chat template drops the reply's thought, so it is not trained. {_FIX}"
        else:
            yield (
                "the chat template drops the thought of an earlier reply, so it is not trained. "
                "Give that reply a row that ends with it, or set data.chat_template."
            )
    yield from _audit_calls(message, trained_text)
    if message.get("weight", 1) != 1:
        yield "a message's weight is neither 0 nor 1, and is taken as 1. Use 0 to leave it out."


def audit_options(options: dict[str, Any], template: str, text: str) -> Iterator[str]:
    """Check that a template shows the tools, and reads each option that it is given."""
    for tool in options.get("tools") or []:
        function = tool.get("function") or tool
        if isinstance(function, dict) and not _is_shown(str(function.get("name", "")), text):
            yield f"the chat template drops the description of a tool. {_FIX}"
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
            yield f"the chat template drops a tool call. {_FIX}"
        elif not all(_is_shown(word, text) for word in _texts_in(arguments)):
            yield f"the chat template drops an argument of a tool call. {_FIX}"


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
