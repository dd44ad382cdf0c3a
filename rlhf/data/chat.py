"""Text and messages as token ids."""

import functools
import json
import re
from datetime import datetime
from typing import Any

from jinja2 import TemplateError
from transformers import BatchEncoding, PreTrainedTokenizerBase

from rlhf.data.image_store import IMAGE_MARK, EncodedImage
from rlhf.data.messages import Content, Message, Messages, parse_json
from rlhf.errors import UserError

# A word that no real text holds, by which a place is found in what a template renders.
MARKER = "RLHFSTANDIN7391"
# Some templates state the date. The real one would change the prompts at midnight and bar a resume.
_TEMPLATE_DATE = datetime(2026, 1, 1)
_THOUGHT_KEYS = ("reasoning_content", "thinking", "reasoning")
_DATE_CALL = re.compile(r"""strftime_now\((['"])(.*?)\1\)""")
# Tokenizing takes up to 400 bytes a character, so a longer text is first measured piece by piece.
_PIECE_CHARACTERS = 2**14
_TOKENS_PER_CUT = 32  # far more than cutting a text in two adds


class TemplateRefusal(UserError):
    """A chat template raised an error on some messages."""


class TooLong(Exception):
    """A text has more tokens than there is room for, and was not tokenized."""

    def __init__(self, characters: int, least_tokens: int) -> None:
        self.characters = characters
        self.least_tokens = least_tokens


class UnknownToken(UserError):
    """A text has a token that the tokenizer knows and the model does not."""

    def __init__(self, spelling: str, token_id: int, num_embeddings: int) -> None:
        self.token = (
            f"the token {spelling} (id {token_id}), but the model has only {num_embeddings} "
            "embeddings. Leave the token out, or resize the model's embeddings and save it."
        )
        super().__init__(f"A text holds {self.token}")


def as_text(content: Content) -> str:
    """Return text as it is, and messages as their texts with a blank line between them."""
    if isinstance(content, str):
        return content
    return "\n\n".join(message["content"] for message in content)


def render_chat(tokenizer: PreTrainedTokenizerBase, messages: Messages, **options: Any) -> str:
    """Apply the chat template. `options` are those of `apply_chat_template`."""
    try:
        template = _with_fixed_date(tokenizer.get_chat_template(tools=options.get("tools")))
        messages = [_with_fitting_calls(message, tokenizer, template) for message in messages]
        messages = [_with_fitting_thought(message, tokenizer, template) for message in messages]
        images = [image for message in messages for image in message.get("images", ())]
        if images or _needs_parts(tokenizer, template):
            messages = [_as_parts(message) for message in messages]
        text = tokenizer.apply_chat_template(
            messages, tokenize=False, **{"chat_template": template} | options
        )
        return _with_expansions(text, images) if images else text
    except (TemplateError, TypeError, ValueError) as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        raise TemplateRefusal(
            f"The chat template of {tokenizer.name_or_path} refuses the messages: {cause}."
        ) from error


@functools.lru_cache(maxsize=8)
def _with_fixed_date(template: str) -> str:
    return _DATE_CALL.sub(lambda call: json.dumps(_TEMPLATE_DATE.strftime(call[2])), template)


def _try_template(tokenizer: PreTrainedTokenizerBase, template: str, messages: Messages) -> str:
    """Render a probe conversation. One that the template refuses gives no text."""
    try:
        return tokenizer.apply_chat_template(messages, tokenize=False, chat_template=template)
    except (TemplateError, TypeError, ValueError):
        return ""


def _as_parts(message: Message) -> Message:
    if not message.get("images"):
        return message | {"content": [{"type": "text", "text": message["content"]}]}
    parts = []
    for piece in re.split(f"({IMAGE_MARK})", message["content"]):
        if piece == IMAGE_MARK:
            parts.append({"type": "image"})
        elif piece:
            parts.append({"type": "text", "text": piece})
    return message | {"content": parts}


def _with_expansions(text: str, images: list[EncodedImage]) -> str:
    """Replace what the template wrote for each image, as the model's processor would."""
    if not all(isinstance(image, EncodedImage) for image in images):
        raise ValueError("only a row's prompt may hold images")
    placeholder = images[0].placeholder
    expanded, *pieces = text.split(placeholder)
    if len(pieces) != len(images):
        raise ValueError(f"it writes {placeholder} {len(pieces)} times for {len(images)} image(s)")
    for image, piece in zip(images, pieces, strict=True):
        expanded += image.expansion + piece
    return expanded


@functools.lru_cache(maxsize=8)
def _needs_parts(tokenizer: PreTrainedTokenizerBase, template: str) -> bool:
    """Whether a template shows text only from a list of parts, as some for images do."""
    message = {"role": "user", "content": MARKER}
    if MARKER in _try_template(tokenizer, template, [message]):
        return False
    return MARKER in _try_template(tokenizer, template, [_as_parts(message)])


def _with_fitting_thought(
    message: Message, tokenizer: PreTrainedTokenizerBase, template: str
) -> Message:
    """Give a message's thought under the key that the template reads."""
    if not message.get("reasoning_content"):
        return message
    return message | {_thought_key(tokenizer, template): message["reasoning_content"]}


@functools.lru_cache(maxsize=8)
def _thought_key(tokenizer: PreTrainedTokenizerBase, template: str) -> str:
    for key in _THOUGHT_KEYS:
        messages: Messages = [
            {"role": "user", "content": "?"},
            {"role": "assistant", "content": "!", key: MARKER},
        ]
        if MARKER in _try_template(tokenizer, template, messages):
            return key
    return _THOUGHT_KEYS[0]


def _with_fitting_calls(
    message: Message, tokenizer: PreTrainedTokenizerBase, template: str
) -> Message:
    """Give each call's arguments as JSON text or as an object, whichever the template can show."""
    if not message.get("tool_calls"):
        return message
    calls = []
    for call in message["tool_calls"]:
        arguments = call.get("function", {}).get("arguments")
        is_text = isinstance(arguments, str)
        if arguments is not None and not _shows_arguments(tokenizer, template, is_text):
            if is_text:
                arguments = parse_json(arguments)
            elif _shows_arguments(tokenizer, template, is_text=True):
                arguments = json.dumps(arguments, ensure_ascii=False)
            call = call | {"function": call["function"] | {"arguments": arguments}}
        calls.append(call)
    return message | {"tool_calls": calls}


@functools.lru_cache(maxsize=8)
def _shows_arguments(tokenizer: PreTrainedTokenizerBase, template: str, is_text: bool) -> bool:
    """Whether a template shows arguments of that form, and not as Python's or as quoted text."""
    arguments = {"key": MARKER}
    function = {"name": "probe", "arguments": json.dumps(arguments) if is_text else arguments}
    call = {"type": "function", "id": "call00001", "function": function}
    messages: Messages = [
        {"role": "user", "content": "?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
    ]
    text = _try_template(tokenizer, template, messages)
    if is_text:
        return json.dumps(arguments) in text
    return MARKER in text and repr(arguments) not in text


def check_length(tokenizer: PreTrainedTokenizerBase, text: str, max_tokens: int | None) -> None:
    """Raise `TooLong` for a long text that cannot fit, at a cost that `max_tokens` bounds."""
    if max_tokens is None or len(text) <= max(_PIECE_CHARACTERS, max_tokens):
        return
    least_tokens = 0
    for start in range(0, len(text), _PIECE_CHARACTERS):
        piece = text[start : start + _PIECE_CHARACTERS]
        tokens = tokenizer(piece, add_special_tokens=False, verbose=False)["input_ids"]
        least_tokens += len(tokens) - _TOKENS_PER_CUT
        if least_tokens > max_tokens:
            raise TooLong(len(text), least_tokens)


def tokenize(tokenizer: PreTrainedTokenizerBase, texts: list[str], **options: Any) -> BatchEncoding:
    """Call the tokenizer, and refuse an id beyond the `num_embeddings` of the model that it is for.

    Some publishers give a tokenizer a few tokens more than its model has.
    """
    encoded = tokenizer(texts, return_attention_mask=False, verbose=False, **options)
    num_embeddings = getattr(tokenizer, "num_embeddings", None)
    largest = max((max(tokens) for tokens in encoded["input_ids"] if tokens), default=0)
    if num_embeddings is not None and largest >= num_embeddings:
        raise UnknownToken(str(tokenizer.convert_ids_to_tokens(largest)), largest, num_embeddings)
    return encoded


def tokenize_rendered(tokenizer: PreTrainedTokenizerBase, texts: list[str]) -> list[list[int]]:
    """Tokenize what a chat template wrote. It alone decides on special tokens."""
    return tokenize(tokenizer, texts, add_special_tokens=False)["input_ids"]


def encode_chats(
    tokenizer: PreTrainedTokenizerBase, chats: list[Messages], **options: Any
) -> list[list[int]]:
    """Render and tokenize conversations."""
    return tokenize_rendered(tokenizer, [render_chat(tokenizer, chat, **options) for chat in chats])


def encode_texts(tokenizer: PreTrainedTokenizerBase, texts: list[str]) -> list[list[int]]:
    """Tokenize plain texts with the tokenizer's special tokens, but never with a second BOS."""
    double_bos = [tokenizer.bos_token_id] * 2
    encoded = tokenize(tokenizer, texts)["input_ids"]
    return [tokens[1:] if tokens[:2] == double_bos else tokens for tokens in encoded]
