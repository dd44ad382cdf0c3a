"""Rows as prompts to sample from."""

import itertools
from dataclasses import dataclass, replace
from typing import Any

from transformers import PreTrainedTokenizerBase

from rlhf.config.schema import DataConfig
from rlhf.data.chat import as_text, encode_chats, encode_texts
from rlhf.data.schemas import PLACEHOLDER, Content, Fields, Messages, fill
from rlhf.data.sets import EncodedSet
from rlhf.data.tables import Row
from rlhf.data.text_formats import plain_name
from rlhf.errors import UserError


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    content: Content  # in the data's own form, after `data.template`
    messages: Messages | None  # what the chat template was given, if it was used
    columns: dict[str, Any]
    source: str  # the name of its data

    @property
    def text(self) -> str:
        return as_text(self.content)

    @property
    def size(self) -> int:
        return len(self.tokens)

    @property
    def identity(self) -> list[Any]:
        return [self.tokens, self.columns]


PromptSet = EncodedSet[Prompt]


def encode_prompts(
    tokenizer: PreTrainedTokenizerBase, rows: list[Fields], data: DataConfig
) -> list[Prompt]:
    contents = [with_template(row.prompt(), row, data) for row in rows]
    chats: list[Any] = [
        as_chat(content, row, data, tokenizer) for content, row in zip(contents, rows, strict=True)
    ]
    if chats[0] is None:
        encoded = encode_texts(tokenizer, list(map(as_text, contents)))
    else:
        encoded = []
        for options, alike in itertools.groupby(
            zip(chats, rows, strict=True), lambda pair: pair[1].chat_options()
        ):
            encoded += encode_chats(
                tokenizer, [chat for chat, _ in alike], **{"add_generation_prompt": True} | options
            )
    if not all(encoded):
        raise rows[encoded.index([])].fault(
            "it gives a prompt of no tokens. Fill it in, or remove the row."
        )
    parts = zip(encoded, contents, chats, rows, strict=True)
    return [
        Prompt(tokens, content, chat, row.columns(), data.path)
        for tokens, content, chat, row in parts
    ]


def reworded(
    prompt: Prompt, text: str, tokenizer: PreTrainedTokenizerBase, data: DataConfig
) -> Prompt:
    """With `text` in place of its own."""
    data = replace(data, prompt_column="prompt", answer_column=None, template=None)
    (new,) = encode_prompts(
        tokenizer, [Fields(Row({"prompt": text}, "The environment's opening"), data)], data
    )
    return replace(new, columns=prompt.columns, source=prompt.source)


def as_chat(
    content: Content, row: Fields, data: DataConfig, tokenizer: PreTrainedTokenizerBase
) -> Messages | None:
    """The messages for the chat template, or None if none is in use."""
    if data.chat and not tokenizer.chat_template:
        raise UserError(
            "data.chat=true, but the model's tokenizer has no chat template. Set data.chat=false."
        )
    if data.chat is False or not tokenizer.chat_template:
        if data.system_prompt or data.chat_template_kwargs:
            raise UserError(
                "data.system_prompt and data.chat_template_kwargs need a chat template; none is in use."
            )
        if not isinstance(content, str):
            raise row.fault(
                "it holds chat messages, but no chat template is in use. Use a chat model, or text."
            )
        return None
    messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
    if data.system_prompt and messages[0]["role"] != "system":
        return [{"role": "system", "content": data.system_prompt}, *messages]
    return messages


def with_template(content: Content, row: Fields, data: DataConfig) -> Content:
    """`data.template` around the text, or around the user's last message."""
    if data.template is None:
        return content
    named = set(PLACEHOLDER.findall(data.template))
    if not named & {"prompt", data.prompt_column}:
        raise UserError(
            "data.template must hold {prompt}, where each row's prompt goes. null means no template."
        )
    answers = {"answer", plain_name(data.answer_column or "")} & set(map(plain_name, row.values))
    if shown := [name for name in named if plain_name(name) in answers]:
        raise UserError(
            f"data.template holds {{{shown[0]}}}, which would show the answer. Reword it."
        )
    if isinstance(content, str):
        return fill(data.template, row.values | {"prompt": content, data.prompt_column: content})
    last = max(
        (index for index, message in enumerate(content) if message["role"] == "user"),
        default=len(content) - 1,
    )
    filled = content[last] | {"content": with_template(content[last]["content"], row, data)}
    return [*content[:last], filled, *content[last + 1 :]]
