"""Choose the chat template, and find out from probe conversations how it behaves."""

import logging
from collections.abc import Collection
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from rlhf.config.schema import DataConfig
from rlhf.data.chat import MARKER, TemplateRefusal, render_chat, tokenize_rendered
from rlhf.data.episode import common_length
from rlhf.data.messages import Message, Messages
from rlhf.errors import UserError

logger = logging.getLogger(__name__)

SYSTEM_MESSAGES = "system messages"
TOOL_RESULTS = "tool results"
_QUESTION = {"role": "user", "content": "?"}
_ANSWER = {"role": "assistant", "content": "!"}
_RESULT = {"role": "tool", "name": "probe", "tool_call_id": "call00001", "content": MARKER}


def set_chat_template(tokenizer: PreTrainedTokenizerBase, data: DataConfig) -> None:
    """Give the tokenizer `data.chat_template`, if it is set. The export then has it too."""
    template = data.chat_template
    if template is None:
        return
    if data.chat is False:
        raise UserError("data.chat_template is set, but data.chat=false. Remove one of them.")
    if "{{" not in template and "{%" not in template:
        try:
            template = Path(template).expanduser().read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise UserError(
                f"data.chat_template is neither Jinja text nor a UTF-8 file of it: {error}"
            ) from None
    tokenizer.chat_template = template

    probe = [_QUESTION | {"content": MARKER}]
    if data.system_prompt:
        probe.insert(0, {"role": "system", "content": data.system_prompt})
    try:
        text = render_chat(tokenizer, probe, **data.chat_template_kwargs)
    except TemplateRefusal as error:
        raise UserError(f"data.chat_template cannot be applied: {error.__cause__}") from None
    if MARKER not in text:
        raise UserError("data.chat_template does not show the user's message. Check its Jinja.")


def uses_template(tokenizer: PreTrainedTokenizerBase, data: DataConfig) -> bool:
    """Whether rows go through a chat template."""
    return data.chat is not False and bool(tokenizer.chat_template)


def undeclared_turn_end(
    tokenizer: PreTrainedTokenizerBase, options: dict[str, Any], eos_ids: Collection[int]
) -> int | None:
    """Return the special token with which the template ends a reply, if no EOS goes with it.

    Base models often ship their chat model's template without declaring its end of turn.
    """
    exchange = [_QUESTION, _ANSWER | {"content": MARKER}]
    texts = [
        _probe(tokenizer, messages, options).partition(MARKER)[2]
        for messages in (exchange, [*exchange, _QUESTION])
    ]
    # What follows a reply both at the end and before another message is what closes the reply.
    at_end, before_question = tokenize_rendered(tokenizer, texts)
    closing = at_end[: common_length(at_end, before_question)]
    if any(token in eos_ids for token in closing):
        return None
    return _last_special_token(tokenizer, closing)


def undeclared_call_end(
    tokenizer: PreTrainedTokenizerBase, options: dict[str, Any], eos_ids: Collection[int]
) -> int | None:
    """Return the special token that ends a tool call, if no EOS comes before the tool's result."""
    call = call_message("probe", {"key": MARKER})
    texts = [
        _probe(tokenizer, messages, options).partition(MARKER)[2].partition(MARKER)[0]
        for messages in ([_QUESTION, call], [_QUESTION, call, _RESULT])
    ]
    at_end, before_result = tokenize_rendered(tokenizer, texts)
    if any(token in eos_ids for token in before_result):
        return None
    return _last_special_token(tokenizer, at_end[: common_length(at_end, before_result)])


def _last_special_token(tokenizer: PreTrainedTokenizerBase, tokens: list[int]) -> int | None:
    added_tokens = tokenizer.added_tokens_decoder
    special = [token for token in tokens if token in added_tokens and added_tokens[token].special]
    return special[-1] if special else None


def stop_ids(
    tokenizer: PreTrainedTokenizerBase, data: DataConfig, eos_ids: frozenset[int]
) -> frozenset[int]:
    """Return the tokens that end a sampled response: each EOS, and the template's end of turn."""
    if not uses_template(tokenizer, data):
        return eos_ids
    options = data.chat_template_kwargs
    finders = {"reply": undeclared_turn_end}
    if options.get("tools"):
        finders["tool call"] = undeclared_call_end
    for kind, find_end in finders.items():
        end = find_end(tokenizer, options, eos_ids)
        if end is not None:
            logger.warning(
                "The chat template ends a %s with %s, which the model does not declare as an EOS. "
                "Responses stop there too. The export's generation config lists its id, %d.",
                kind,
                tokenizer.decode([end]),
                end,
            )
            eos_ids |= {end}
    return eos_ids


def dropped_parts(tokenizer: PreTrainedTokenizerBase, options: dict[str, Any]) -> list[str]:
    """Return the kinds of content that the template leaves out or refuses."""
    thinking = _ANSWER | {"reasoning_content": MARKER}
    probes = {
        SYSTEM_MESSAGES: [{"role": "system", "content": MARKER}, _QUESTION],
        "the last reply's reasoning_content": [_QUESTION, thinking],
        "earlier replies' reasoning_content": [_QUESTION, thinking, _QUESTION, _ANSWER],
        "tool calls": [_QUESTION, call_message("probe", {"key": MARKER})],
        TOOL_RESULTS: [_QUESTION, call_message("probe", {"key": "?"}), _RESULT],
    }
    return [kind for kind, chat in probes.items() if MARKER not in _probe(tokenizer, chat, options)]


def check_tool_results_are_shown(tokenizer: PreTrainedTokenizerBase, data: DataConfig) -> None:
    """Refuse a template through which the model would never see what its tools answer."""
    if not uses_template(tokenizer, data):
        return
    if TOOL_RESULTS in dropped_parts(tokenizer, data.chat_template_kwargs):
        raise UserError(
            f"The chat template of {tokenizer.name_or_path} drops or refuses messages of the role "
            "tool, so the model would not see the results of env.tools. Set data.chat_template."
        )


def call_message(name: str, arguments: dict[str, Any], call_id: str = "call00001") -> Message:
    """Return a reply that is one tool call. Some templates insist on an id of nine characters."""
    call = {"type": "function", "id": call_id, "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def written_reply(
    tokenizer: PreTrainedTokenizerBase, message: Message, options: dict[str, Any]
) -> str:
    """Return what the model would write for a message, or "" if the template refuses it."""
    question = _QUESTION | {"content": MARKER + "?"}
    try:
        prompt = render_chat(tokenizer, [question], **options | {"add_generation_prompt": True})
    except TemplateRefusal:
        return ""
    exchange = _probe(tokenizer, [question, message], options)
    texts = [text.partition(question["content"])[2] for text in (prompt, exchange)]
    opening, tokens = tokenize_rendered(tokenizer, texts)
    return tokenizer.decode(tokens[common_length(opening, tokens) :])


def _probe(tokenizer: PreTrainedTokenizerBase, messages: Messages, options: dict[str, Any]) -> str:
    """Render a closed conversation. One that the template refuses gives no text."""
    closed = {"add_generation_prompt": False, "continue_final_message": False}
    try:
        return render_chat(tokenizer, messages, **options | closed)
    except TemplateRefusal:
        return ""
