"""From an agent's messages to token ids, and from sampled ids back to a message."""

import inspect
import json
import re
from dataclasses import replace
from typing import Any

from transformers import PreTrainedTokenizerBase

from rlhf.config.schema import DataConfig
from rlhf.data.calls import FamilyCallParser, find_call_parser
from rlhf.data.chat import render_chat
from rlhf.data.messages import Message, Messages, parse_json
from rlhf.data.observations import encode_conversation, encode_observation
from rlhf.data.template import SYSTEM_MESSAGES, TOOL_RESULTS, dropped_parts, uses_template
from rlhf.data.thoughts import Reply
from rlhf.envs.calls import JsonCallParser, ToolCall
from rlhf.errors import UserError
from rlhf.inference.sampling import Response
from rlhf.rollout.agents.grammars import Grammars, Matcher
from rlhf.rollout.agents.request import ChatRequest, Json, invalid, unsupported
from rlhf.utils.seeding import derive_seed

_ANY_TOOL = {
    "type": "function",
    "function": {
        "name": "rlhf_probe",
        "description": "?",
        "parameters": {"type": "object", "properties": {}, "required": []},
    },
}
_RESERVED_ARGUMENTS = {"messages", "conversations", "tokenizer"} | set(
    inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters
)
_THOUGHT_TAG_TOKENS = 48  # enough to hold the tag that opens or closes a thought
_LEADING_TAG = re.compile(r"<[^<>]*>|\[\w+\]")


def with_any_tool(data: DataConfig) -> DataConfig:
    """Return the section with a tool among its template's arguments, as a call may bring one."""
    return replace(data, chat_template_kwargs=data.chat_template_kwargs | {"tools": [_ANY_TOOL]})


class ChatCodec:
    """Applies the policy's chat template to requests, and reads the tool calls in its replies."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        data: DataConfig,
        eos_ids: frozenset[int],
        grammars: Grammars,
    ) -> None:
        self._grammars = grammars
        self._tokenizer = tokenizer
        self._eos_ids = eos_ids
        self._options = data.chat_template_kwargs if uses_template(tokenizer, data) else None
        self._knows_developer = "developer" in str(tokenizer.chat_template)
        dropped = [] if self._options is None else dropped_parts(tokenizer, self._options)
        self._refuses_system = data.strict and SYSTEM_MESSAGES in dropped
        self._parser: FamilyCallParser | None = None
        self._shows_tools = False
        # An agent may never use a tool, so a template that cannot is refused only by a call.
        self._tool_obstacle: str | None = None
        try:
            self._probe_tools(with_any_tool(data))
        except UserError as error:
            self._tool_obstacle = str(error)

    def encode(
        self, request: ChatRequest, history: list[int], num_known: int, max_tokens: int
    ) -> list[int]:
        """Return the tokens to add to `history`, which holds the first `num_known` messages.

        Messages that are far longer than `max_tokens` raise `TooLong`, and are not tokenized.
        """
        self._check_tools(request)
        options = self._options_for(request)
        messages = self._for_template(request)[num_known:]
        if self._refuses_system and any(message["role"] == "system" for message in messages):
            raise invalid(
                "messages",
                "The chat template drops or refuses system messages. Set data.chat_template, or "
                "data.strict=false to go on without them.",
            )
        try:
            if not history:
                return encode_conversation(self._tokenizer, messages, options, max_tokens)
            return encode_observation(
                self._tokenizer, messages, options, history[-1], self._eos_ids, max_tokens
            )
        except (UserError, AttributeError, LookupError) as error:  # A template may raise anything.
            raise invalid("messages", str(error)) from error

    def matcher(self, request: ChatRequest, prompt: list[int]) -> Matcher | None:
        """Return what holds the reply to the request's schema or tool_choice, if it has one."""
        if request.schema is None and not request.forced_tools:
            return None
        tail = self._tokenizer.decode(prompt[-_THOUGHT_TAG_TOKENS:])
        return self._grammars.matcher(request, self._options_for(request), tail)

    def to_message(self, request: ChatRequest, response: Response, reply: Reply) -> Message:
        """Return a reply as the agent gets it. Malformed calls stay in its text."""
        calls = [] if response.ending == "length" else self._calls(request, reply)
        text = reply.answer if request.wants_bare_answer else reply.text
        message: Message = {"role": "assistant", "content": text}
        if calls:
            message["content"] = self._text_before_calls(reply)
            message["tool_calls"] = [
                _as_sent(call, derive_seed(response.seed, index))
                for index, call in enumerate(calls)
            ]
        if reply.thought and (calls or text == reply.answer):
            message["reasoning_content"] = reply.thought
        for stop in request.stop:
            message["content"] = message["content"].partition(stop)[0]
        return message

    def _options_for(self, request: ChatRequest) -> Json | None:
        """Return the arguments of the chat template. A request's own beat the run's."""
        if self._options is None:
            if request.template_kwargs:
                raise unsupported("chat_template_kwargs", "No chat template is in use.")
            return None
        if reserved := sorted(_RESERVED_ARGUMENTS & request.template_kwargs.keys()):
            message = f"{reserved[0]} is no variable of the template, and cannot be set by a call."
            raise unsupported("chat_template_kwargs", message)
        options = self._options
        if effort := request.reasoning_effort:
            # Frameworks send an effort unasked, so it does not undo the run's own switch.
            options = {"enable_thinking": effort != "none", "reasoning_effort": effort} | options
        return (
            options | request.template_kwargs | ({"tools": request.tools} if request.tools else {})
        )

    def _probe_tools(self, data: DataConfig) -> None:
        options = data.chat_template_kwargs
        if self._options is None:
            raise UserError("Tools need a chat template, and none is in use.")
        if TOOL_RESULTS in dropped_parts(self._tokenizer, options):
            raise UserError("The chat template drops or refuses messages of the role tool.")
        self._parser = find_call_parser(self._tokenizer, data, self._eos_ids)
        prompt = render_chat(self._tokenizer, [{"role": "user", "content": "?"}], **options)
        self._shows_tools = "rlhf_probe" in prompt

    def _check_tools(self, request: ChatRequest) -> None:
        has_results = any(message["role"] == "tool" for message in request.messages)
        if self._tool_obstacle and (request.tools or has_results):
            raise unsupported("tools", f"{self._tool_obstacle} Set data.chat_template.")
        if self._shows_tools:
            return
        for name in _tool_names(request):
            if not any(name in message["content"] for message in request.messages):
                raise unsupported(
                    "tools",
                    f"The chat template does not show the model its tools. Describe {name} in a "
                    "message, or set data.chat_template.",
                )

    def _for_template(self, request: ChatRequest) -> Messages:
        """Give each tool result its tool's name, which some templates need and OpenAI's lack."""
        names = _tool_names(request)
        name_of_call = {}
        messages = []
        for message in request.messages:
            for call in message.get("tool_calls", []):
                name_of_call[str(call.get("id"))] = call["function"]["name"]
            if message["role"] == "tool":
                name = name_of_call.get(str(message.get("tool_call_id")), message.get("name"))
                # A template may show the name, so it is never a word of the policy's own.
                message = message | {"name": name if name in names else "unknown"}
            if message["role"] == "developer" and not self._knows_developer:
                message = message | {"role": "system"}
            messages.append(message)
        return messages

    def _calls(self, request: ChatRequest, reply: Reply) -> list[ToolCall]:
        if request.max_tool_calls == 0:
            return []
        parser = replace(self._parser, tools=request.tools) if self._parser else JsonCallParser()
        calls = parser.parse(reply.marked_answer)
        if any(call.error for call in calls):
            return []
        return calls[: request.max_tool_calls]

    def _text_before_calls(self, reply: Reply) -> str:
        """Return what precedes the tag that opens a call. A form without one leaves no text."""
        own_tag = _LEADING_TAG.match(self._parser.example) if self._parser else None
        text, tag, _ = reply.marked_answer.partition(own_tag[0] if own_tag else "<tool_call>")
        text = text.strip()
        return text if tag and reply.answer.lstrip().startswith(text) else ""


def _tool_names(request: ChatRequest) -> list[str]:
    return [tool["function"]["name"] for tool in request.tools]


def _as_sent(call: ToolCall, seed: int) -> dict[str, Any]:
    arguments = json.dumps(parse_json(call.arguments), ensure_ascii=False, default=str)
    # An escape that the policy wrote may stand for a lone surrogate, which no client can send back.
    name, arguments = (text.encode(errors="replace").decode() for text in (call.name, arguments))
    return {
        "id": f"{seed:016x}"[-9:],  # Mistral's templates insist on nine characters.
        "type": "function",
        "function": {"name": name, "arguments": arguments},
    }
