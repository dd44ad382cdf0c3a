"""Tell a reply's thought from its answer, in whichever way the model marks it."""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from rlhf.data.chat import MARKER, TemplateRefusal, render_chat
from rlhf.data.template import written_reply

# This many of a prompt's last tokens are enough to hold the opening of a thought.
_PROMPT_TAIL = 48
_THOUGHT = MARKER + "THOUGHT"
_ANSWER = MARKER + "ANSWER"


@dataclass(frozen=True)
class ThoughtMarkup:
    """How a family marks its thoughts.

    Attributes:
        opening: The text before a thought. It is empty if the prompt always opens one.
        closing: The text after a thought.
        header: A pattern for what stands before an answer and is no part of it.
    """

    opening: str
    closing: str
    header: str | None = None

    def split(self, text: str, prompt_tail: str) -> tuple[str, str]:
        """Return the thought, and the rest of the text. A thought that is cut off has no rest."""
        before_closing, closing, _ = text.partition(self.closing)
        is_closed_unopened = bool(closing) and self.opening not in before_closing
        if is_closed_unopened or prompt_tail.rstrip().endswith(self.opening):
            text = self.opening + text.removeprefix(self.opening)
        opening = re.escape(self.opening) or r"\A"
        pattern = rf"{opening}(.*?)(?:{re.escape(self.closing)}|\Z)"
        pieces = re.split(pattern, text, flags=re.DOTALL)
        return "\n".join(pieces[1::2]), "".join(pieces[::2])


_THINK_TAGS = ThoughtMarkup("<think>", "</think>")
# Each is known by a token of the family's vocabulary, since some templates never show a thought.
_MARKUP_BY_TOKEN = {
    "<|channel|>": ThoughtMarkup(  # gpt-oss
        "<|channel|>analysis<|message|>",
        "<|end|>",
        r"(?:<\|start\|>assistant|\A)[^<]*<\|channel\|>[^<]*(?:<\|constrain\|>[^<]*)?<\|message\|>",
    ),
    "<|channel>": ThoughtMarkup("<|channel>thought", "<channel|>"),  # Gemma 4
    "[THINK]": ThoughtMarkup("[THINK]", "[/THINK]"),  # Mistral
    "<|START_THINKING|>": ThoughtMarkup("<|START_THINKING|>", "<|END_THINKING|>"),  # Command
}


class Reply(NamedTuple):
    """What the policy wrote in one turn.

    Attributes:
        text: What rewards and environments read. It has no special tokens. A thought stays in it
            if its tags are ordinary text, and is left out if it would run into the answer. An
            opening tag that the chat template wrote for the model is put back.
        thought: The thought alone, or "" if there is none.
        answer: All that is not thought.
        marked_answer: The answer with its special tokens, of which a tool call may be made.
    """

    text: str
    thought: str
    answer: str
    marked_answer: str


class ReplyReader:
    """Decodes the policy's replies.

    Args:
        tokenizer: The policy's tokenizer.
        chat_options: The options of the chat template, or None if no template is in use.

    Attributes:
        markup: How the model marks a thought, or None if nothing shows that it thinks.
        template_opening: The tag, with any space after it, by which the template itself opens
            each reply's thought. It is "" if the model does that.
    """

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, chat_options: dict[str, Any] | None
    ) -> None:
        self._tokenizer = tokenizer
        added_tokens = tokenizer.added_tokens_decoder.values()
        special = {token.content for token in added_tokens if token.special}
        self._special = re.compile("|".join(map(re.escape, sorted(special, key=len)[::-1])))
        vocabulary = {token.content for token in added_tokens}
        markups = [markup for token, markup in _MARKUP_BY_TOKEN.items() if token in vocabulary]
        if not markups and chat_options is not None:
            markups = _markup_of_template(tokenizer, chat_options)
        self._markups = [*markups, _THINK_TAGS]
        shows_tags = chat_options is not None and "think>" in str(tokenizer.chat_template)
        self.markup = self._markups[0] if markups or shows_tags else None
        self.template_opening = ""
        if chat_options is not None:
            self.template_opening = _opening_of_template(tokenizer, chat_options, self._markups)

    def read(self, prompt: list[int], tokens: list[int]) -> Reply:
        """Decode the `tokens` that followed a prompt. They do not include the final EOS."""
        text = self._tokenizer.decode(tokens, skip_special_tokens=True)
        marked_text = self._tokenizer.decode(tokens)
        # An image's placeholders are negative, and are in no vocabulary.
        tail_tokens = [token for token in prompt[-_PROMPT_TAIL:] if token >= 0]
        prompt_tail = self._tokenizer.decode(tail_tokens)
        for markup in self._markups:
            thought, marked_answer = markup.split(marked_text, prompt_tail)
            answer = re.sub(markup.header, "", marked_answer) if markup.header else marked_answer
            if answer == marked_text:
                continue
            answer = self._without_special_tokens(answer).strip()
            if self._without_special_tokens(markup.closing) != markup.closing:
                text = answer
            elif prompt_tail.endswith(self.template_opening) and markup.opening not in text:
                text = self.template_opening + text
            if markup.closing not in marked_text:
                marked_answer = marked_text  # a model may make a call without closing its thought
            return Reply(text, self._without_special_tokens(thought).strip(), answer, marked_answer)
        return Reply(text, "", text, marked_text)

    def _without_special_tokens(self, text: str) -> str:
        return self._special.sub("", text)


def _opening_of_template(
    tokenizer: PreTrainedTokenizerBase, options: dict[str, Any], markups: list[ThoughtMarkup]
) -> str:
    question = {"role": "user", "content": "?"}
    try:
        prompt = render_chat(tokenizer, [question], **options | {"add_generation_prompt": True})
    except TemplateRefusal:
        return ""
    for markup in markups:
        if markup.opening and prompt.rstrip().endswith(markup.opening):
            return prompt[prompt.rindex(markup.opening) :]
    return ""


def _markup_of_template(
    tokenizer: PreTrainedTokenizerBase, options: dict[str, Any]
) -> list[ThoughtMarkup]:
    """Learn the markup from how the template writes a thought, unless it is `<think>` or none."""
    plain = {"role": "assistant", "content": _ANSWER}
    text = written_reply(tokenizer, plain | {"reasoning_content": _THOUGHT}, options)
    opening, _, after_thought = text.partition(_THOUGHT)
    separator, answer, _ = after_thought.partition(_ANSWER)
    if not answer or not separator.strip() or _THINK_TAGS.closing in separator:
        return []
    header = written_reply(tokenizer, plain, options).partition(_ANSWER)[0].strip()
    closing = separator.strip().removesuffix(header).strip()
    if not header or closing in ("", separator.strip()):
        return [ThoughtMarkup(opening.strip(), separator.strip())]
    return [ThoughtMarkup(opening.strip(), closing, r"\A\s*" + re.escape(header))]
