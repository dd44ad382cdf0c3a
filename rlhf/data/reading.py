"""How a reward model reads a prompt with its response. Its training and its use share this code."""

import re
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

from transformers import PreTrainedTokenizerBase

from rlhf.config.schema import DataConfig
from rlhf.data.chat import as_text, check_length, encode_chats, encode_texts, tokenize
from rlhf.data.messages import Content, Messages, continue_prefill
from rlhf.data.prompts import Prompt, with_last_question
from rlhf.data.schemas import Fields, fill
from rlhf.data.template import uses_template
from rlhf.errors import UserError

# An encoder is told which text of a pair a token belongs to. That number, times this, is in its id.
SEGMENT = 2**24

_TRANSCRIPT = re.compile(r"\s*Human:.*\n\nAssistant:", re.DOTALL)
_SPEAKERS = {"user": "Human", "assistant": "Assistant"}
_DESCRIPTIONS = {
    "chat": "a conversation, in its own chat template",
    "text": "one text",
    "pair": "a pair of texts",
}


@dataclass(frozen=True)
class Reading:
    """A reward model's format. A model that we train stores it in its config as `reward_format`.

    Attributes:
        format: `chat`, `text` or `pair`.
        lead: In a text, the space before a reply. A continuation brings its own.
        is_transcript: Whether a text has turns that begin with "Human:" and "Assistant:".
        template: The `data.template` of its training.
        system_prompt: Likewise.
    """

    format: str
    lead: str = "\n\n"
    is_transcript: bool = False
    template: str | None = None
    system_prompt: str | None = None

    @classmethod
    def of_pairs(
        cls,
        rows: list[Fields],
        data: DataConfig,
        tokenizer: PreTrainedTokenizerBase,
        format: str,
        is_encoder: bool,
    ) -> "Reading":
        """Return the format in which some pairs are trained on. `format` may be `auto`."""
        pairs = [row.pair(needs_prompt=False) for row in rows]
        has_prompts = not all(row.has_text_pair for row in rows)
        if format == "chat" and not (has_prompts and uses_template(tokenizer, data)):
            raise UserError(
                "reward.format=chat needs a chat template, and pairs with a prompt column or "
                "messages. Set data.chat_template, or reward.format=text."
            )
        if format == "auto" and has_prompts and uses_template(tokenizer, data):
            format = "chat"
        elif format == "auto":
            format = "pair" if has_prompts and is_encoder else "text"
        if format != "text":
            return cls(format)
        leads = Counter(
            reply[: len(reply) - len(reply.lstrip())]
            for prompt, *replies in pairs
            for reply in replies
            if isinstance(prompt, str) and prompt and isinstance(reply, str) and reply.strip()
        )
        starts = [as_text(prompt) + as_text(chosen) for prompt, chosen, _ in pairs]
        is_transcript = bool(starts) and all(map(_TRANSCRIPT.match, starts))
        return cls(format, leads.most_common(1)[0][0] if leads else cls.lead, is_transcript)

    def __str__(self) -> str:
        if self.format == "text" and self.is_transcript:
            return "a transcript of Human and Assistant"
        return _DESCRIPTIONS[self.format]

    def with_own_wording(self, data: DataConfig) -> DataConfig:
        """Return `data` with the wording of the model's training, where it has none itself."""
        template = data.template or self.template
        return replace(
            data, template=template, system_prompt=data.system_prompt or self.system_prompt
        )

    def question(self, prompt: Prompt) -> Content:
        """Return a policy's prompt, in any template and system prompt of the model's own."""
        question = prompt.messages or prompt.content
        if self.template is not None:
            bare = prompt.bare_question
            question = with_last_question(
                question,
                lambda text: fill(str(self.template), prompt.columns | {"prompt": bare or text}),
            )
        if self.format != "chat":
            # The system message and any history that the chat template adds are no part of a text.
            return question if isinstance(question, str) else question[-_turns(prompt.content) :]
        messages = _as_messages(question)
        if self.system_prompt is not None and not prompt.has_own_system:
            turns = messages[1:] if messages[0]["role"] == "system" else messages
            messages = [{"role": "system", "content": self.system_prompt}, *turns]
        return messages

    def encode(
        self,
        tokenizer: PreTrainedTokenizerBase,
        question: Content,
        reply: Messages,
        is_continuation: bool,
        max_tokens: int | None = None,
        cut_to: int | None = None,
    ) -> list[int]:
        """Return the ids that the model is given.

        Args:
            is_continuation: Whether the reply goes on from the last character of the question.
            max_tokens: A text that is sure to have more raises `TooLong`.
            cut_to: A text with more loses its start, and a pair the end of its longer part.
        """
        if self.format == "pair":
            texts = [as_text(question), as_text(reply)]
            check_length(tokenizer, "".join(texts), max_tokens)
            cut: dict[str, Any] = {"truncation": True, "max_length": cut_to} if cut_to else {}
            encoded = tokenize(tokenizer, texts[:1], text_pair=texts[1:], **cut)
            tokens = encoded["input_ids"][0]
            segments = encoded.get("token_type_ids", [[0] * len(tokens)])[0]
            return [token + SEGMENT * part for token, part in zip(tokens, segments, strict=True)]

        if self.format == "chat":
            messages = _as_messages(question)
            is_prefilled = is_continuation and messages[-1]["role"] == "assistant"
            chat = continue_prefill(messages, reply) if is_prefilled else messages + reply
            (tokens,) = encode_chats(tokenizer, [chat])
        else:
            text = self._text(question, reply, is_continuation)
            check_length(tokenizer, text, max_tokens)
            (tokens,) = encode_texts(tokenizer, [text])
        if cut_to and len(tokens) > cut_to:
            # The first token is often a BOS or a CLS, on which the model relies.
            tokens = tokens[:1] + tokens[len(tokens) - cut_to + 1 :]
        return tokens or [tokenizer.eos_token_id or 0]  # Even an empty text must have a score.

    def _text(self, question: Content, reply: Messages, is_continuation: bool) -> str:
        start = as_text(question)
        if self.is_transcript and not _TRANSCRIPT.match(start):
            messages = _as_messages(question)
            start = _transcript(messages)
            if messages[-1]["role"] != "assistant":
                start, is_continuation = start + "\n\nAssistant:", False
        first, *later = [message["content"] for message in reply]
        if not is_continuation and not first.startswith(self.lead):
            start += self.lead
        if self.is_transcript:
            return start + first + _transcript(reply[1:])
        return start + ("" if is_continuation else "\n\n").join([first, *later])


def _turns(content: Content) -> int:
    return 1 if isinstance(content, str) else len(content)


def _as_messages(content: Content) -> Messages:
    return [{"role": "user", "content": content}] if isinstance(content, str) else content


def _transcript(messages: Messages) -> str:
    return "".join(
        f"\n\n{_SPEAKERS.get(message['role'], 'Human')}: {message['content']}"
        for message in messages
    )


def shown(tokenizer: PreTrainedTokenizerBase, tokens: list[int]) -> str:
    """Return what `Reading.encode` gave as text, with its special tokens."""
    return str(tokenizer.decode([token % SEGMENT for token in tokens]))
