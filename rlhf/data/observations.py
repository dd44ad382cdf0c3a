"""The tokens that go between one reply and the next.

The chat template is shown a stand-in for the history, which is never decoded or encoded again.
"""

from collections.abc import Collection
from typing import Any

from transformers import PreTrainedTokenizerBase

from rlhf.data.chat import MARKER, TemplateRefusal, as_text, check_length, render_chat, tokenize
from rlhf.data.messages import Messages
from rlhf.data.template import call_message
from rlhf.errors import UserError

_QUESTION = {"role": "user", "content": "?"}
_ARGUMENT = "RLHFARGUMENT7391"


def encode_conversation(
    tokenizer: PreTrainedTokenizerBase,
    messages: Messages,
    chat_options: dict[str, Any] | None,
    max_tokens: int | None = None,
) -> list[int]:
    """Return the tokens of a whole prompt. As in an observation, its messages' texts stay text."""
    if chat_options is None:
        check_length(tokenizer, as_text(messages), max_tokens)
        return tokenize(tokenizer, [as_text(messages)], split_special_tokens=True)["input_ids"][0]
    messages, literal_texts = _set_literal_texts_aside(tokenizer, messages)
    text = render_chat(tokenizer, messages, **chat_options | {"add_generation_prompt": True})
    return _tokenize_around(tokenizer, text, literal_texts, max_tokens)


def encode_observation(
    tokenizer: PreTrainedTokenizerBase,
    messages: Messages,
    chat_options: dict[str, Any] | None,
    last_token: int,
    eos_ids: Collection[int],
    max_tokens: int | None = None,
) -> list[int]:
    """Return the tokens of an observation, up to the opening of the next reply.

    Args:
        tokenizer: The policy's tokenizer.
        messages: What the environment or the tools answered.
        chat_options: The options of the chat template. With None, the bare text is encoded.
        last_token: The token that the reply ended in.
        eos_ids: The tokens that end a reply.
        max_tokens: A text that is sure to have more is not tokenized, and raises `TooLong`.
    """
    if chat_options is None:
        check_length(tokenizer, as_text(messages), max_tokens)
        return _tokenize(tokenizer, as_text(messages), is_literal=True)
    options = chat_options | {"add_generation_prompt": True}
    messages, literal_texts = _set_literal_texts_aside(tokenizer, messages)

    # The template closes the reply, which the policy may have done itself.
    stop = _stop_after_calls(tokenizer, messages, options, eos_ids)
    if stop is not None:
        text = _text_after_calls(tokenizer, messages, options)
        tokens = _tokenize_around(tokenizer, text, literal_texts, max_tokens)
        return tokens[stop + 1 :] if last_token in eos_ids else tokens[stop:]

    conversation = [_QUESTION, {"role": "assistant", "content": MARKER}, *messages]
    _, shown_reply, text = render_chat(tokenizer, conversation, **options).partition(MARKER)
    if not shown_reply:
        raise _drops_messages(tokenizer)
    tokens = _tokenize_around(tokenizer, text, literal_texts, max_tokens)
    if last_token in eos_ids:
        for index, token in enumerate(tokens[:2]):
            if token in eos_ids:
                return tokens[index + 1 :]
    return tokens


def _set_literal_texts_aside(
    tokenizer: PreTrainedTokenizerBase, messages: Messages
) -> tuple[Messages, list[str]]:
    """Put `MARKER` for each text that spells a special token, which could close its own turn."""
    added_tokens = tokenizer.added_tokens_decoder.values()
    special_words = [token.content for token in added_tokens if token.special]
    reserved_words = [MARKER, _ARGUMENT, *special_words]
    safe_messages = []
    literal_texts = []
    for message in messages:
        if any(word in message["content"] for word in reserved_words):
            literal_texts.append(message["content"])
            message = message | {"content": MARKER}
        safe_messages.append(message)
    return safe_messages, literal_texts


def _stop_after_calls(
    tokenizer: PreTrainedTokenizerBase,
    messages: Messages,
    options: dict[str, Any],
    eos_ids: Collection[int],
) -> int | None:
    """Return where the stop token lies among the tokens of `_text_after_calls`.

    It is None unless the messages are tool results, and the template shows calls that then stop.
    """
    if any(message["role"] != "tool" for message in messages):
        return None
    marked = [message | {"content": MARKER} for message in messages]
    try:
        closing, *results = _text_after_calls(tokenizer, marked, options).split(MARKER)
    except TemplateRefusal:  # some take only one call a turn
        return None
    if len(results) != len(messages):
        return None
    tokens = _tokenize(tokenizer, closing, is_literal=False)
    return next((index for index, token in enumerate(tokens) if token in eos_ids), None)


def _text_after_calls(
    tokenizer: PreTrainedTokenizerBase, results: Messages, options: dict[str, Any]
) -> str:
    """Render tool results after stand-ins for their calls, from which templates take the names."""
    calls: list[dict[str, Any]] = []
    linked_results = []
    for number, result in enumerate(results, 1):
        call_id = f"call{number:05}"
        message = call_message(result.get("name", "tool"), {"key": _ARGUMENT}, call_id)
        calls += message["tool_calls"]
        linked_results.append(result | {"tool_call_id": call_id})
    reply = {"role": "assistant", "content": "", "tool_calls": calls}
    text = render_chat(tokenizer, [_QUESTION, reply, *linked_results], **options)
    _, shown_call, rest = text.rpartition(_ARGUMENT)
    return rest if shown_call else ""


def _tokenize_around(
    tokenizer: PreTrainedTokenizerBase, text: str, literal_texts: list[str], max_tokens: int | None
) -> list[int]:
    """Tokenize what the template wrote, with the literal texts in the places of `MARKER`."""
    first_piece, *pieces = text.split(MARKER)
    if len(pieces) != len(literal_texts):
        raise _drops_messages(tokenizer)
    check_length(tokenizer, "".join([first_piece, *pieces, *literal_texts]), max_tokens)
    tokens = _tokenize(tokenizer, first_piece, is_literal=False)
    for literal_text, piece in zip(literal_texts, pieces, strict=True):
        tokens += _tokenize(tokenizer, literal_text, is_literal=True)
        tokens += _tokenize(tokenizer, piece, is_literal=False)
    return tokens


def _tokenize(tokenizer: PreTrainedTokenizerBase, text: str, is_literal: bool) -> list[int]:
    encoded = tokenize(tokenizer, [text], add_special_tokens=False, split_special_tokens=is_literal)
    return encoded["input_ids"][0]


def _drops_messages(tokenizer: PreTrainedTokenizerBase) -> UserError:
    return UserError(
        f"The chat template of {tokenizer.name_or_path} drops messages, so it cannot hold a "
        "conversation. Set data.chat_template to one that keeps them."
    )
