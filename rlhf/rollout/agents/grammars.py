"""Grammars for structured answers and forced tool calls, which llguidance turns into token masks.

How a reply is spelt is learnt from the chat template, by having it write replies with stand-ins.
"""

import json
import re
from functools import cached_property
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from llguidance.hf import from_tokenizer
from transformers import PreTrainedTokenizerBase

from rlhf.data.calls import argument_schemas, json_types, resolved, written_call
from rlhf.data.chat import MARKER
from rlhf.data.episode import common_length
from rlhf.data.messages import parse_json
from rlhf.data.template import written_reply
from rlhf.data.thoughts import ThoughtMarkup
from rlhf.rollout.agents.request import ChatRequest, Json, invalid, unsupported

_NAME = "rlhf_name"
_NUMBER = 7391
# With free space between JSON's tokens, a weak policy writes space until its limit.
_JSON_OPTIONS = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    "coerce_one_of": True,
}
_SPACE = r"/[ \n]{1,2}/?"
_DEFINITIONS = ("$defs", "definitions")
_TEXT = "/(?s:.*)/"


class Matcher:
    """Follows one response through its grammar. It is the sampler's `Constraint`."""

    def __init__(self, vocabulary: LLTokenizer, grammar: str) -> None:
        limits = LLParserLimits(verbose_errors=False)
        self._matcher = LLMatcher(vocabulary, grammar, log_level=0, limits=limits)
        self._num_read = 0

    @property
    def error(self) -> str:
        """Why the grammar cannot be followed, or "". It then allows only the end of the reply."""
        return self._matcher.get_error()

    def allowed_after(self, tokens: list[int]) -> bytes:
        self._matcher.consume_tokens(tokens[self._num_read :])
        self._num_read = len(tokens)
        return self._matcher.compute_bitmask()


class Grammars:
    """Makes the matcher of each request that restricts its answer.

    Args:
        tokenizer: The policy's tokenizer.
        eos_ids: The tokens that end a reply.
        markup: How the policy marks a thought, or None if it does not think.
        obstacle: Why this run cannot sample under a grammar, if it cannot.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        eos_ids: frozenset[int],
        markup: ThoughtMarkup | None,
        obstacle: str | None,
    ) -> None:
        self._tokenizer = tokenizer
        self._eos_ids = eos_ids
        self._markup = markup
        self._obstacle = obstacle

    def matcher(self, request: ChatRequest, options: Json | None, tail: str) -> Matcher:
        """Return a new matcher. The template was given `options`, and its text ends in `tail`."""
        param = request.restricting_parameter
        if self._obstacle:
            raise unsupported(param, self._obstacle)
        if isinstance(self._vocabulary, str):
            message = f"llguidance cannot read the policy's tokenizer: {self._vocabulary}"
            raise unsupported(param, message)
        tools = request.forced_tools or (request.tools if request.max_tool_calls != 0 else [])
        schema = None if request.forced_tools else request.schema
        writer = _Writer(self._tokenizer, self._vocabulary, self._eos_ids, options)
        try:
            grammar = writer.grammar(schema, tools, self._markup, tail)
        except (AttributeError, LookupError, TypeError) as error:  # A schema may hold anything.
            raise invalid(param, f"A tool's schema cannot be read: {error}") from error
        matcher = Matcher(self._vocabulary, grammar)
        if matcher.error:
            raise invalid(param, f"The schema cannot be enforced: {matcher.error}")
        return matcher

    @cached_property
    def _vocabulary(self) -> LLTokenizer | str:
        """It takes a second to make, so only a run that needs it does. A text is an error."""
        try:
            return from_tokenizer(self._tokenizer, eos_token=sorted(self._eos_ids))
        except ValueError as error:
            return str(error)


def _parameters(function: Json) -> Json:
    return {"type": "object"} | (function.get("parameters") or {"additionalProperties": False})


def _listed_values(schema: Json, root: Json) -> list[Any]:
    """Return all the values that a schema or its alternatives allow, or [] if it lists none."""
    values: list[Any] = []
    for each in schema.get("anyOf") or schema.get("oneOf") or [schema]:
        option = resolved(each, root)
        listed = [option["const"]] if "const" in option else option.get("enum")
        if not listed and option.get("type") != "null":
            return []
        values += listed or [None]
    return values


class _Writer:
    """Writes one grammar, in llguidance's dialect of Lark. Its methods return expressions."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        vocabulary: LLTokenizer,
        eos_ids: frozenset[int],
        options: Json | None,
    ) -> None:
        self._tokenizer = tokenizer
        self._vocabulary = vocabulary
        self._eos_ids = eos_ids
        self._options = options
        self._rules: list[str] = []

    def grammar(
        self, schema: Json | None, tools: list[Json], markup: ThoughtMarkup | None, tail: str
    ) -> str:
        """Allow a thought, and then JSON of the schema or a call of one of the tools."""
        plain = {"role": "assistant", "content": MARKER}
        header = self._before_answer(plain, markup).strip()
        endings = self._calls([tool["function"] for tool in tools]) if tools else []
        if schema is not None:
            endings.append(f"{self._literal(header)} {self._json(schema)}")

        thought = ""
        if markup is not None and not tail.rstrip().endswith(markup.closing):
            bridge = self._before_answer(plain | {"reasoning_content": "?"}, markup).strip()
            thought = self._until(markup.closing + bridge.removesuffix(header))
            if not tail.rstrip().endswith(markup.opening):
                thought = f"({self._literal(markup.opening)} {thought})?"
        return "\n".join([f"start: {thought} {_SPACE} ({' | '.join(endings)})", *self._rules])

    def _before_answer(self, message: Json, markup: ThoughtMarkup | None) -> str:
        """Return what the template writes between any thought and a reply's text."""
        if self._options is None:
            return ""
        before, answer, _ = written_reply(self._tokenizer, message, self._options).partition(MARKER)
        if not answer or markup is None:
            return ""
        return before.rpartition(markup.closing)[2]

    def _calls(self, functions: list[Json]) -> list[str]:
        arguments = {"key_a": "text_a"}
        with_text = self._written(arguments)
        if isinstance(bare := parse_json(with_text), dict):
            # As strings, its first characters would shut out an answer that begins as it does.
            return [self._bare_call(bare, each) for each in functions]
        for spelling in (json.dumps(arguments), json.dumps(arguments, separators=(",", ":"))):
            before, found, after = with_text.partition(spelling)
            if found:
                return [
                    f"{self._literal(before, each)} {self._json(_parameters(each))} "
                    f"{self._literal(after, each)}"
                    for each in functions
                ]

        # Each argument has tags of its own, and a text may have other ones than a number.
        with_numbers = self._written({"key_a": _NUMBER, "key_b": _NUMBER})
        pieces = re.split(f"key_a|key_b|{_NUMBER}", with_numbers)
        text_pieces = re.split("key_a|text_a", with_text)
        if len(pieces) != 5 or len(text_pieces) != 3:
            message = f"A call cannot be forced in the chat template's form: {with_text!r}"
            raise unsupported("tool_choice", message)
        opening, before_value, between, _, closing = pieces
        _, before_text, after_text = text_pieces
        value_end = "".join(between[: common_length(between, closing)].rpartition(">")[:2])
        text_end = after_text.removesuffix(closing) + value_end
        between, closing = between.removeprefix(value_end), closing.removeprefix(value_end)

        def argument(key: str, schema: Any, root: Json) -> str:
            schema = resolved(schema, root)

            def as_json(allowed: Json) -> str:
                value = f"{self._json(allowed, root)} {self._literal(value_end)}"
                return f"{self._literal(key + before_value)} {value}"

            types = json_types(schema, root) or ["string"]
            if (
                "string" not in types or text_end == '"'
            ):  # Python's calls spell a text as JSON does.
                return as_json(schema)
            start = self._literal(key + before_text)
            values = _listed_values(schema, root)
            if not values:  # The parser would hand a text in JSON's quotes on with them.
                return f"{start} {self._until(text_end)}"
            words = [self._literal(each + text_end) for each in values if isinstance(each, str)]
            forms = [f"{start} {word}" for word in words]
            if others := [each for each in values if not isinstance(each, str)]:
                forms.append(as_json({"enum": others}))
            return " | ".join(forms)

        calls = []
        for function in functions:
            root = _parameters(function)
            required = resolved(root, root).get("required") or []
            # Built from the last argument: `first` must hold one, and `rest` follows one.
            first, rest = "", ""
            for key, schema in reversed(argument_schemas(function).items()):
                one = self._rule(argument(key, schema, root))
                or_later = f" | {first}" if first and key not in required else ""
                first = self._rule(f"{one} {rest}{or_later}")
                rest = f"({self._literal(between)} {one}){'' if key in required else '?'} {rest}"
            if first:
                ends = [self._literal(text, function) for text in (opening, closing)]
                calls.append(f"{ends[0]} {first} {ends[1]}")
            if not first or not required:
                calls.append(self._literal(self._written({}), function))
        return calls

    def _written(self, arguments: Json) -> str:
        """Return a call as the policy writes it. A template that shows none leaves it to JSON."""
        assert self._options is not None
        text = written_call(self._tokenizer, self._options, self._eos_ids, _NAME, arguments)
        as_json = json.dumps({"name": _NAME, "arguments": arguments})
        return text if _NAME in text else f"<tool_call>{as_json}</tool_call>"

    def _bare_call(self, example: Json, function: Json) -> str:
        """A call that is one JSON object, with the keys of an example."""
        parameters = _parameters(function)
        properties = {
            key: parameters
            if isinstance(value, dict)
            else {"const": value.replace(_NAME, function["name"])}
            for key, value in example.items()
        }
        closed = {"type": "object", "required": list(example), "additionalProperties": False}
        return self._json(closed | {"properties": properties}, parameters)

    def _json(self, schema: Json, root: Json | None = None) -> str:
        definitions = {key: each for key, each in (root or {}).items() if key in _DEFINITIONS}
        whole = definitions | schema | {"x-guidance": _JSON_OPTIONS}
        return self._rule(f"%json {json.dumps(whole)}")

    def _rule(self, expression: str, attributes: str = "") -> str:
        name = f"rule_{len(self._rules)}"
        self._rules.append(f"{name}{attributes}: {expression}")
        return name

    def _literal(self, text: str, function: Json | None = None) -> str:
        return " ".join(self._pieces(text.replace(_NAME, function["name"]) if function else text))

    def _until(self, end: str) -> str:
        """Any text, up to and including the first `end`."""
        pieces = self._pieces(end)
        if pieces[0].startswith("<["):  # No text holds a special token.
            return " ".join([_TEXT, *pieces])
        return " ".join([self._rule(f"{_TEXT} {pieces[0]}", "[lazy]"), *pieces[1:]])

    def _pieces(self, text: str) -> list[str]:
        """Cut a text into strings and special tokens, which a grammar must name by their ids."""
        pieces = []
        for spelling, token in self._tokenizer.get_added_vocab().items():
            if spelling in text and self._vocabulary.is_special_token(token):
                pieces.append((len(spelling), spelling, token))
        if not pieces:
            return [json.dumps(text, ensure_ascii=False)] if text else []
        _, spelling, token = max(pieces)
        before, _, after = text.partition(spelling)
        return [*self._pieces(before), f"<[{token}]>", *self._pieces(after)]
