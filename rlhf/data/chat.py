"""Text and messages as token ids."""

import json
import re
from collections.abc import Collection
from datetime import datetime
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from rlhf.data.schemas import Content, Messages
from rlhf.errors import UserError

# Some chat templates state the date. The real one would change the prompts at midnight, and so bar a resume.
_TEMPLATE_DATE = datetime(2026, 1, 1)
_STAND_IN = "RLHFSTANDIN7391"
_TODAY = re.compile(r"""strftime_now\((['"])(.*?)\1\)""")


def as_text(content: Content) -> str:
    return (
        content
        if isinstance(content, str)
        else "\n\n".join(message["content"] for message in content)
    )


def render_chats(
    tokenizer: PreTrainedTokenizerBase, chats: list[Messages], **options: Any
) -> list[str]:
    try:
        template = tokenizer.get_chat_template(tools=options.get("tools"))
        template = _TODAY.sub(lambda call: json.dumps(_TEMPLATE_DATE.strftime(call[2])), template)
        return tokenizer.apply_chat_template(
            chats, tokenize=False, **{"chat_template": template} | options
        )
    except (TemplateError, TypeError) as error:
        raise UserError(
            f"The chat template of {tokenizer.name_or_path} refuses the messages: {error}"
        ) from error


def encode_chats(
    tokenizer: PreTrainedTokenizerBase, chats: list[Messages], **options: Any
) -> list[list[int]]:
    """The template alone decides on special tokens."""
    texts = render_chats(tokenizer, chats, **options)
    return tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)[
        "input_ids"
    ]


def encode_texts(tokenizer: PreTrainedTokenizerBase, texts: list[str]) -> list[list[int]]:
    """With the tokenizer's special tokens, but never a second BOS."""
    twice = [tokenizer.bos_token_id] * 2
    encoded = tokenizer(texts, return_attention_mask=False, verbose=False)["input_ids"]
    return [tokens[1:] if tokens[:2] == twice else tokens for tokens in encoded]


def encode_observation(
    tokenizer: PreTrainedTokenizerBase,
    messages: Messages,
    chat_options: dict[str, Any] | None,
    last_token: int,
    eos_ids: Collection[int],
) -> list[int]:
    """What goes between a reply that ends in `last_token` and the next one. Without `chat_options`, the bare text.

    The template is shown a stand-in for the history, which is never decoded or encoded again.
    """

    def ids(text: str, literal: bool) -> list[int]:
        return tokenizer(
            text, add_special_tokens=False, split_special_tokens=literal, verbose=False
        )["input_ids"]

    if chat_options is None:
        return ids(as_text(messages), True)
    # Text that spells a special token is set aside and encoded on its own, so that it cannot close its turn.
    special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    spelt = [
        m["content"]
        for m in messages
        if _STAND_IN in m["content"] or any(s in m["content"] for s in special)
    ]
    shown = [m | {"content": _STAND_IN} if m["content"] in spelt else m for m in messages]
    history = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _STAND_IN}]
    (text,) = render_chats(
        tokenizer, [history + shown], **chat_options | {"add_generation_prompt": True}
    )
    _, *pieces = text.split(_STAND_IN)
    if len(pieces) != len(spelt) + 1:
        raise UserError(
            f"The chat template of {tokenizer.name_or_path} drops messages, so it cannot hold a conversation."
        )
    tokens = ids(pieces[0], False)
    for content, piece in zip(spelt, pieces[1:], strict=True):
        tokens += ids(content, True) + ids(piece, False)
    # The template closes the reply, which the policy may have done itself.
    closing = next((index + 1 for index, token in enumerate(tokens[:2]) if token in eos_ids), 0)
    return tokens[closing if last_token in eos_ids else 0 :]
