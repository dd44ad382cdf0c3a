"""Rows as prompts to sample from."""

import difflib
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from transformers import PreTrainedTokenizerBase

from rlhf.config.schema import DataConfig
from rlhf.data.audit import audit_context, audit_keys, audit_options
from rlhf.data.chat import (
    TemplateRefusal,
    as_text,
    check_length,
    encode_texts,
    render_chat,
    tokenize_rendered,
)
from rlhf.data.columns import CONVERSATION_COLUMNS, plain_name
from rlhf.data.image_store import ImageStore
from rlhf.data.messages import Content, Messages, continue_prefill, ends_in_prefill, parse_json
from rlhf.data.row_images import (
    key_placeholders,
    opened_columns,
    refuse_images,
    with_images,
    without_images,
)
from rlhf.data.schemas import PLACEHOLDER, Fields, Loss, fill
from rlhf.data.sets import EncodedSet
from rlhf.data.tables import Row
from rlhf.data.template import uses_template
from rlhf.errors import UserError

OPEN_REPLY = {"add_generation_prompt": True}
CONTINUE_REPLY = {"add_generation_prompt": False, "continue_final_message": True}
NEEDS_TEMPLATE = "only messages in a chat template can show one. Use a chat model and messages."


@dataclass(frozen=True)
class Prompt:
    """One row, ready to be sampled from and scored."""

    tokens: list[int]
    content: Content  # in the data's own form, after `data.template`
    messages: Messages | None  # what the chat template was given, if it was used
    columns: dict[str, Any]
    source: str  # the name of its data
    chat_options: dict[str, Any] = field(default_factory=dict)  # the config's and the row's
    is_prefilled: bool = False  # whether its last message is the start of the reply
    bare_question: str | None = None  # the text that `data.template` was put around
    has_own_system: bool = False  # whether its row brings a system message

    @property
    def text(self) -> str:
        return as_text(self.content)

    @property
    def size(self) -> int:
        return len(self.tokens)

    @property
    def identity(self) -> list[Any]:
        return [self.tokens, self.columns]

    def with_reply(self, reply: Messages) -> Messages:
        """Return the whole exchange. The prompt must have `messages`."""
        assert self.messages is not None
        if self.is_prefilled:
            return continue_prefill(self.messages, reply)
        return [*self.messages, *reply]


PromptSet = EncodedSet[Prompt]


def encode_prompts(
    tokenizer: PreTrainedTokenizerBase,
    rows: list[Fields],
    data: DataConfig,
    images: ImageStore | None = None,
) -> list[Prompt]:
    """Format and tokenize the prompt of each row. A model that takes no `images` has no store."""
    prompts = []
    chats: list[Messages] = []
    texts = []
    for row in rows:
        bare = row.prompt()
        content = with_template(bare, row, data)
        messages = as_chat(content, row, data, tokenizer)
        chats.append(with_images(messages, row, images) if messages else [])
        columns = row.columns() | opened_columns(row)
        prompt = Prompt([], without_images(content), without_images(messages), columns, data.path)
        has_system = not isinstance(bare, str) and bare[0]["role"] == "system"
        prompt = replace(
            prompt,
            bare_question=data.template and _last_question(bare)[1],
            has_own_system=has_system or isinstance(row.side_column("system"), str),
        )
        if messages is None:
            texts.append(as_text(content))
            check_length(tokenizer, texts[-1], row.max_tokens)
        else:
            is_prefilled = has_prefill(messages, row)
            prompt = replace(prompt, chat_options=row.chat_options(), is_prefilled=is_prefilled)
            options = (CONTINUE_REPLY if is_prefilled else OPEN_REPLY) | prompt.chat_options
            texts.append(render_audited(tokenizer, chats[-1], row, options))
        prompts.append(prompt)

    tokenize = tokenize_rendered if uses_template(tokenizer, data) else encode_texts
    encoded = tokenize(tokenizer, texts)
    for prompt, row, chat, tokens in zip(prompts, rows, chats, encoded, strict=True):
        if not tokens:
            raise row.fault("it gives a prompt of no tokens. Fill it in, or remove the row.")
        prompt.tokens.extend(key_placeholders(tokens, chat, row, images))
    return prompts


def check_has_no_image(prompt: Prompt) -> None:
    """Refuse to let an environment replace a prompt that has an image."""
    if min(prompt.tokens) < 0:
        raise UserError(
            "The environment replaces a prompt that has an image, which the model would then not "
            "see. Have its reset return no text, or set data.image_column=null."
        )


def reworded(
    prompt: Prompt, text: Content, tokenizer: PreTrainedTokenizerBase, data: DataConfig
) -> Prompt:
    """Return a prompt with `text` in place of its own, for an environment that opens the talk."""
    check_has_no_image(prompt)
    data = replace(
        data,
        prompt_column="prompt",
        answer_column=None,
        image_column=None,
        template=None,
        chat_template_kwargs=data.chat_template_kwargs | prompt.chat_options,
    )
    row = Row({"prompt": text, "system": prompt.columns.get("system")}, "The environment's opening")
    (opening,) = encode_prompts(tokenizer, [Fields(row, data)], data)
    return replace(opening, columns=prompt.columns, source=prompt.source)


def render_row(
    tokenizer: PreTrainedTokenizerBase, messages: Messages, row: Fields, options: dict[str, Any]
) -> str:
    """Apply the chat template to a row's messages. An error names the row."""
    try:
        return render_chat(tokenizer, messages, **options)
    except TemplateRefusal as error:
        raise row.fault(f"{error} Change the row, or set data.chat_template.") from error


def render_audited(
    tokenizer: PreTrainedTokenizerBase, messages: Messages, row: Fields, options: dict[str, Any]
) -> str:
    """Apply the chat template, and add whatever it drops to the row's notices."""
    text = render_row(tokenizer, messages, row, options)
    check_length(tokenizer, text, row.max_tokens)
    template = tokenizer.get_chat_template(options.get("chat_template"), options.get("tools"))
    row.notices.update(audit_context(messages, text), audit_options(options, template, text))
    row.notices.update(audit_keys(messages, template))
    return text


def has_prefill(messages: Messages, row: Fields) -> bool:
    """Whether a row's prompt column ends with the start of the reply."""
    if row.prompt_column is None or not ends_in_prefill(messages):
        return False
    if row.prompt_column in CONVERSATION_COLUMNS:
        row.notices.add(
            Loss(
                "the prompt ends in an assistant's message, which the model continues. If that is "
                "the whole reply, set data.prompt_column=prompt, and it is left out."
            )
        )
    return True


def as_chat(
    content: Content, row: Fields, data: DataConfig, tokenizer: PreTrainedTokenizerBase
) -> Messages | None:
    """Return the messages for the chat template, or None if no template is in use."""
    if not uses_template(tokenizer, data):
        _check_plain_text(content, row, data)
        return None

    messages = content
    if isinstance(messages, str):
        messages = [*_history(row), {"role": "user", "content": messages}]
    row_system = row.side_column("system")
    if not isinstance(row_system, str | None):
        row.notices.add(Loss("the column system is not used, as it is not text. Rename it."))
        row_system = None
    if messages[0]["role"] == "system":
        if row_system and row_system.strip() != messages[0]["content"].strip():
            row.notices.add(
                Loss(
                    "the column system is not used, as the messages have a system message of "
                    "their own. Remove one of the two."
                )
            )
        return messages
    if system := row_system or data.system_prompt:
        return [{"role": "system", "content": system}, *messages]
    return messages


def _history(row: Fields) -> Messages:
    """Return Alpaca's `history`, a list of [question, reply] pairs, as messages."""
    history = parse_json(row.side_column("history"))
    if not history or plain_name(row.prompt_column or "") != "instruction":
        return []
    messages = []
    for exchange in history if isinstance(history, list) else [history]:
        match exchange:
            case [str(question), str(reply)]:
                messages.append({"role": "user", "content": question})
                messages.append({"role": "assistant", "content": reply})
            case _:
                raise row.fault("history must be a list of [question, reply] pairs of text.")
    return messages


def _check_plain_text(content: Content, row: Fields, data: DataConfig) -> None:
    """Refuse or report what only a chat template could show."""
    refuse_images(content, row, NEEDS_TEMPLATE)
    if data.chat:
        raise UserError(
            "data.chat=true, but the model's tokenizer has no chat template. Set "
            "data.chat_template, or data.chat=false."
        )
    if data.system_prompt or data.chat_template_kwargs:
        raise UserError(
            "data.system_prompt and data.chat_template_kwargs need a chat template; none is in use."
        )
    if not isinstance(content, str):
        raise row.fault(
            "it holds chat messages, but no chat template is in use. Use a chat model or text, or "
            "set data.chat_template."
        )
    for column in ("system", "history"):
        if row.side_column(column) is not None:
            row.notices.add(
                Loss(
                    f"the column {column} is not used, as no chat template is. Set "
                    f"data.chat_template, or name {{{column}}} in data.template."
                )
            )


def with_template(content: Content, row: Fields, data: DataConfig) -> Content:
    """Put `data.template` around a text, or around the user's last message."""
    if data.template is None:
        return content
    _check_template(data.template, row, data)

    def wrap(text: str) -> str:
        assert data.template is not None
        return fill(data.template, row.values | {"prompt": text, data.prompt_column: text})

    return with_last_question(content, wrap)


def with_last_question(content: Content, change: Callable[[str], str]) -> Content:
    """Return a text, or messages, with `change` applied to what the user said last."""
    last, text = _last_question(content)
    if isinstance(content, str):
        return change(text)
    return [*content[:last], content[last] | {"content": change(text)}, *content[last + 1 :]]


def _last_question(content: Content) -> tuple[int, str]:
    if isinstance(content, str):
        return 0, content
    user_turns = [index for index, message in enumerate(content) if message["role"] == "user"]
    last = user_turns[-1] if user_turns else len(content) - 1
    return last, content[last]["content"]


def _check_template(template: str, row: Fields, data: DataConfig) -> None:
    placeholders = PLACEHOLDER.findall(template)
    if "prompt" not in placeholders and data.prompt_column not in placeholders:
        raise UserError(
            "data.template must hold {prompt}, where each row's prompt goes. null means no "
            "template."
        )
    answer_columns = {"answer", plain_name(data.answer_column or "")}
    answer_columns &= set(map(plain_name, row.values))
    outside_latex = re.sub(r"\\\w+\{\w+\}", "", template)
    for name in placeholders:
        if plain_name(name) in answer_columns:
            raise UserError(
                f"data.template holds {{{name}}}, which would show the answer. Reword it."
            )
        # Braces such as those of \boxed{x} are text, but one letter off a column is a slip.
        columns = {plain_name(column) for column in row.values} - answer_columns
        if name != "prompt" and plain_name(name) not in columns and f"{{{name}}}" in outside_latex:
            for column in difflib.get_close_matches(plain_name(name), columns, 1, 0.8):
                row.notices.add(
                    Loss(f"data.template holds {{{name}}}, and the column is {column}.")
                )
