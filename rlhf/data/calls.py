"""Find the tool calls in a reply, in whichever form its model's family writes them.

JSON between `<tool_call>` tags or as the whole reply is not here, since `ToolUse` reads that.
"""

# ruff: noqa: RUF001 (DeepSeek's tokens are spelt with full-width bars)

from collections.abc import Collection, Container
from dataclasses import dataclass
from typing import Any, NamedTuple
from urllib.parse import unquote

from transformers import PreTrainedTokenizerBase

from rlhf.config.schema import DataConfig
from rlhf.data.chat import tokenize_rendered
from rlhf.data.template import call_message, uses_template, written_reply
from rlhf.envs.calls import JsonCallParser, ToolCall
from rlhf.errors import UserError
from rlhf.utils.versions import require_transformers

_PROBE_CALL = ToolCall("tool_name", {"count": 2, "text": "6 * 7, or (so)"})
_PROBE_TYPES = {"count": {"type": "integer"}, "text": {"type": "string"}}
_PROBE_TOOL = {"name": _PROBE_CALL.name, "parameters": {"properties": _PROBE_TYPES}}
# In the order in which a text is tried as each, so that "1" is no boolean.
_JSON_TYPES = {
    dict: "object",
    list: "array",
    int: "integer",
    float: "number",
    bool: "boolean",
    type(None): "null",
    str: "string",
}
_MAX_UNION_DEPTH = 4  # A union may refer to itself.


class CallForm(NamedTuple):
    """One way to write calls.

    Attributes:
        field: The `tool_calls` field of a response template.
        token: A token that only this form's families have. It tells the form where the chat
            template never shows a call.
        oldest_transformers: The first release that can parse it, if not all supported ones can.
    """

    field: dict[str, Any]
    token: str | None = None
    oldest_transformers: str | None = None

    @property
    def response_template(self) -> dict[str, Any]:
        # No prompt is given to the parser, so the anchor, which it insists on, is never looked for.
        return {"start_anchor_pattern": r"\Z", "fields": {"tool_calls": self.field}}


def _named(opening: str, closing: str, content: str, **content_args: Any) -> dict[str, Any]:
    """Describe a call whose opening pattern holds its name, and whose content is its arguments."""
    return {
        "open_pattern": opening.replace("NAME", r"(?P<name>[\w.-]+)"),
        "close_pattern": closing,
        "content": content,
        "content_args": content_args,
        "repeats": True,
        "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
    }


def _tagged(opening: str, closing: str, argument: str) -> dict[str, Any]:
    """Describe a call with a tag for each argument. The tool's schema gives a value its type."""
    argument = argument.replace("KEY", r"(?P<key>[\w.-]+)").replace("VALUE", "(?P<value>.*?)")
    return _named(opening, closing, "xml-inline", tag_pattern=argument)


def _listed(
    opening: str, closing: str, content: str, name: str = "name", arguments: str = "arguments"
) -> dict[str, Any]:
    """Describe a list of calls, each with its name and its arguments under the given keys."""
    return {
        "open_pattern": opening,
        "close_pattern": closing,
        "content": content,
        "repeats": True,
        "transform_each": True,
        "transform": {"function": {"name": f"{{{name}}}", "arguments": f"{{{arguments}}}"}},
    }


# A JSON value as the argument of a Python call. Its strings may hold commas and brackets.
_JSON_STRING = r'"(?:[^"\\]|\\.)*+"'
_BRACKETS = rf'(?P<nested>[\[{{](?:{_JSON_STRING}|[^"\[\]{{}}]++|(?&nested))*+[\]}}])'
_KEYWORD_ARGUMENT = rf"\b(?P<key>\w+)=(?P<value>{_JSON_STRING}|{_BRACKETS}|[^,]+)"

CALL_FORMS = {
    "Qwen3.5, Qwen3-Coder, Nemotron 3": CallForm(
        _tagged("<function=NAME>", "</function>", r"<parameter=KEY>\n?VALUE\n?</parameter>")
    ),
    "GLM": CallForm(
        _tagged(
            r"<tool_call>\s*NAME\s*(?=<arg_key>|</tool_call>)",
            "</tool_call>",
            r"<arg_key>KEY</arg_key>\s*<arg_value>VALUE</arg_value>",
        )
    ),
    "DeepSeek V4, MiniMax": CallForm(
        _tagged(
            '<[^<>/]*invoke name="NAME">',
            "</[^<>]*invoke>",
            '<[^<>/]*parameter name="KEY"[^<>]*>VALUE</[^<>]*parameter>',
        )
    ),
    "Gemma 4": CallForm(
        _named(
            r"<\|tool_call>call:NAME",
            r"<tool_call\|>",
            "json",
            unquoted_keys=True,
            string_delims=[['<|"|>', '<|"|>']],
        )
    ),
    "gpt-oss": CallForm(
        _named(
            r"to=functions\.NAME[^<]*(?:<\|(?:channel|constrain)\|>[^<]*)*<\|message\|>",
            r"<\|(?:call|end)\|>",
            "json",
        )
    ),
    "Mistral": CallForm(
        _named(r"\[TOOL_CALLS\]NAME(?:\[CALL_ID\]\w*)?\[ARGS\]", r"(?=\[TOOL_CALLS\])", "json")
    ),
    "Mistral 7B, Nemo": CallForm(_listed(r"\[TOOL_CALLS\]", r"(?=\[TOOL_CALLS\])", "json")),
    "DeepSeek V3": CallForm(
        _named(
            r"<｜tool▁call▁begin｜>(?:function<｜tool▁sep｜>)?NAME(?:<｜tool▁sep｜>|\s*```json)",
            r"(?:```\s*)?<｜tool▁call▁end｜>",
            "json",
        )
    ),
    "Kimi K2": CallForm(
        _named(
            r"<\|tool_call_begin\|>\s*(?:functions\.)?NAME:\d+\s*<\|tool_call_argument_begin\|>",
            r"<\|tool_call_end\|>",
            "json",
        ),
        token="<|tool_call_argument_begin|>",
    ),
    "LFM2": CallForm(
        _listed(r"<\|tool_call_start\|>", r"<\|tool_call_end\|>", "python-call-list"),
        token="<|tool_call_start|>",
        oldest_transformers="5.24",
    ),
    "Granite 3, Phi-4-mini": CallForm(
        _listed(r"<\|tool_call\|>", r"<\|/tool_call\|>", "json"), token="<|tool_call|>"
    ),
    "Command": CallForm(
        _listed(r"<\|START_ACTION\|>", r"<\|END_ACTION\|>", "json", "tool_name", "parameters"),
        token="<|START_ACTION|>",
    ),
    "OLMo 3": CallForm(
        _named(
            r"(?:<function_calls>\s*|\G(?<=\))\n)NAME\(",
            r"\)(?=\s*</function_calls>|\n[\w.-]+\()",
            "xml-inline",
            tag_pattern=_KEYWORD_ARGUMENT,
            value_parser={"name": "json"},
        )
    ),
}


@dataclass(frozen=True)
class FamilyCallParser:
    """Finds the calls that a response template describes, or else any that are written as JSON.

    Attributes:
        tokenizer: The policy's tokenizer.
        response_template: What `tokenizer.parse_response` takes.
        tools: The tools' schemas, which give the arguments their types.
        example: A call as the chat template writes it, or "" if it shows none.
    """

    tokenizer: PreTrainedTokenizerBase
    response_template: dict[str, Any]
    tools: list[dict[str, Any]]
    example: str

    def parse(self, reply: str) -> list[ToolCall]:
        """Return the calls of a reply. If it is malformed, that is one call with an `error`."""
        error = "the call is malformed"
        if self.example:
            one_line = self.example.replace("\n", "")
            error += f". Write it like this: {one_line}"
        try:
            calls = self._parse_own_form(reply)
        except (KeyError, RecursionError, TypeError, ValueError):
            return [ToolCall(error=error)]
        json_calls = [] if calls else JsonCallParser().parse(reply)
        return calls + [ToolCall(error=error) if call.error else call for call in json_calls]

    def _parse_own_form(self, reply: str) -> list[ToolCall]:
        tools = [_with_plain_types(tool.get("function", tool)) for tool in self.tools]
        message = self.tokenizer.parse_response(
            reply, self.response_template, prefix="", tools=tools
        )
        calls = []
        for parsed in message.get("tool_calls", []):
            calls += parsed if isinstance(parsed, list) else [parsed]
        functions = [call["function"] for call in calls]
        return [ToolCall(str(function["name"]), function["arguments"]) for function in functions]


def resolved(schema: Any, root: Any) -> dict[str, Any]:
    """Return a part of the JSON schema `root`, joined with what its `$ref` points at."""
    seen = []
    while isinstance(schema, dict) and (pointer := schema.get("$ref")) and pointer not in seen:
        seen.append(pointer)
        target = root
        for key in str(pointer).split("/")[1:]:
            key = unquote(key).replace("~1", "/").replace("~0", "~")
            target = target.get(key) if isinstance(target, dict) else None
        own = {key: value for key, value in schema.items() if key != "$ref"}
        schema = (target if isinstance(target, dict) else {}) | own
    return schema if isinstance(schema, dict) else {}


def json_types(schema: Any, root: Any, depth: int = 0) -> list[str]:
    """Return the types that a part of the JSON schema `root` allows, or [] if it does not say."""
    schema = resolved(schema, root)
    values = [schema["const"]] if "const" in schema else _as_list(schema.get("enum"))
    types = _as_list(schema.get("type")) or [_JSON_TYPES[type(value)] for value in values]
    if not types and depth < _MAX_UNION_DEPTH:
        parts = [part for key in ("anyOf", "oneOf", "allOf") for part in _as_list(schema.get(key))]
        types = [each for part in parts for each in json_types(part, root, depth + 1)]
    return [*types, "null"] if types and schema.get("nullable") else types


def argument_schemas(function: dict[str, Any]) -> dict[str, Any]:
    """Return the schema of each of a function's arguments, by name."""
    root = function.get("parameters")
    properties = resolved(root, root).get("properties")
    return properties if isinstance(properties, dict) else {}


def _with_plain_types(function: dict[str, Any]) -> dict[str, Any]:
    """State each argument's types outright, since transformers follows no `$ref` or `enum`."""
    properties = {}
    for name, schema in argument_schemas(function).items():
        types = json_types(schema, function["parameters"]) or list(_JSON_TYPES.values())
        properties[name] = {"type": types}
    return {"name": function["name"], "parameters": {"properties": properties}}


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def find_call_parser(
    tokenizer: PreTrainedTokenizerBase, data: DataConfig, stop_ids: Collection[int]
) -> FamilyCallParser | None:
    """Return the parser that reads back a call which the chat template wrote.

    Returns None if calls are JSON, which `ToolUse` reads by itself. Any unknown form is refused.
    """
    if not uses_template(tokenizer, data):
        return None
    options = data.chat_template_kwargs
    tools = options.get("tools", [])
    example = written_call(tokenizer, options, stop_ids, _PROBE_CALL.name, _PROBE_CALL.arguments)
    shipped = getattr(tokenizer, "response_template", None)
    templates = [shipped] if shipped else []

    if _PROBE_CALL.name not in example:
        vocabulary = tokenizer.get_added_vocab()
        if not shipped:
            _check_transformers(vocabulary)
        forms = [form for form in CALL_FORMS.values() if form.token in vocabulary]
        templates += [form.response_template for form in forms]
        return FamilyCallParser(tokenizer, templates[0], tools, "") if templates else None

    if JsonCallParser().parse(example) == [_PROBE_CALL]:
        return None
    for template in templates + [form.response_template for form in CALL_FORMS.values()]:
        if FamilyCallParser(tokenizer, template, [_PROBE_TOOL], "").parse(example) == [_PROBE_CALL]:
            return FamilyCallParser(tokenizer, template, tools, example)
    if "<tool_call>" in (data.system_prompt or ""):
        return None
    _check_transformers(example)
    raise UserError(
        f"The chat template of {tokenizer.name_or_path} writes a tool call in a form that "
        f"env.tools cannot read: {example!r}\nGive the tokenizer a response_template that parses "
        "it, or ask in data.system_prompt for "
        '<tool_call>{"name": ..., "arguments": {...}}</tool_call>.'
    )


def _check_transformers(signs: Container[str]) -> None:
    """Refuse a form that a vocabulary or a call shows, if this transformers cannot parse it."""
    for family, form in CALL_FORMS.items():
        if form.oldest_transformers and form.token and form.token in signs:
            require_transformers(form.oldest_transformers, f"Reading the tool calls of {family}")


def written_call(
    tokenizer: PreTrainedTokenizerBase,
    options: dict[str, Any],
    stop_ids: Collection[int],
    name: str,
    arguments: dict[str, Any],
) -> str:
    """Return a call as the policy would write it, without an empty thought or a stop."""
    message = call_message(name, arguments)
    text = written_reply(tokenizer, message, options).rpartition("</think>")[2]
    (tokens,) = tokenize_rendered(tokenizer, [text])
    end = next((index for index, token in enumerate(tokens) if token in stop_ids), len(tokens))
    return tokenizer.decode(tokens[:end]).strip()
