"""Tool calls, and the parser for those that are written as JSON."""

import json
import re
from typing import Any, NamedTuple, Protocol

# A JSON string is passed over whole, since an argument may spell the closing tag.
_TAGGED_CALL = re.compile(r'<tool_call>((?>"(?:[^"\\\n]|\\.)*+"|.)*?)(?:</tool_call>|$)', re.DOTALL)
_BARE_CALL = re.compile(
    r"""\s*(?:<\|python_tag\|>)?\s*(\{(?=.*"name")(?=.*"(?:parameters|arguments)").*\})\s*""",
    re.DOTALL,
)


class ToolCall(NamedTuple):
    """One call in a reply.

    Args:
        name: The tool's name.
        arguments: Its arguments by name, as a dictionary or as JSON text.
        error: What the policy is told if the call cannot be read.

    Examples:
        >>> ToolCall("double", {"number": 21}).name
        'double'
    """

    name: str = ""
    arguments: Any = None
    error: str | None = None


class CallParser(Protocol):
    """What finds the calls in a reply for `ToolUse`."""

    def parse(self, reply: str) -> list[ToolCall]:
        """Return the calls in their order. An empty list means that the reply is the answer."""


class JsonCallParser:
    """Reads JSON between `<tool_call>` tags (Qwen, Hermes), or as the whole reply (Llama 3).

    Examples:
        >>> JsonCallParser().parse('{"name": "double", "arguments": {"number": 21}}')
        [ToolCall(name='double', arguments={'number': 21}, error=None)]
    """

    def parse(self, reply: str) -> list[ToolCall]:
        """Return the calls that follow the reply's thought."""
        answer = reply.rpartition("</think>")[2]
        texts = _TAGGED_CALL.findall(answer)
        if not texts and (bare := _BARE_CALL.fullmatch(answer)):
            texts = [bare[1]]
        return [_read_call(text) for text in texts]


def _read_call(text: str) -> ToolCall:
    try:
        call = json.loads(text)
        return ToolCall(str(call["name"]), call.get("arguments", call.get("parameters", {})))
    except (ValueError, KeyError, TypeError, RecursionError):
        return ToolCall(error='a call is JSON of the form {"name": ..., "arguments": {...}}')
