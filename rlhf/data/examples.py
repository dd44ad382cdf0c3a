"""Rows as demonstrations and preference pairs: episodes that were written, not sampled."""

from dataclasses import dataclass, field
from typing import Any

from transformers import PreTrainedTokenizerBase

from rlhf.config.schema import DataConfig
from rlhf.data.chat import as_text, encode_chats, encode_texts, render_chats
from rlhf.data.episode import Episode, common_length
from rlhf.data.prompts import as_chat, with_template
from rlhf.data.schemas import Content, Fields, Messages


@dataclass(frozen=True)
class Example:
    episodes: list[Episode]  # one demonstration, or the chosen and the rejected response
    margin: float = 0.0
    columns: dict[str, Any] = field(default_factory=dict)

    @property
    def size(self) -> int:
        return (
            max(len(episode.tokens) for episode in self.episodes) - 1
        )  # the last token is never fed

    @property
    def identity(self) -> list[Any]:
        first = self.episodes[0]
        prompt = first.tokens[: first.start] if first.start > 1 else first.tokens
        return [
            prompt,
            [(episode.tokens, episode.actions) for episode in self.episodes],
            self.margin,
        ]


@dataclass
class ExampleEncoder:
    tokenizer: PreTrainedTokenizerBase
    eos_ids: frozenset[int]

    def demonstrations(self, rows: list[Fields], data: DataConfig) -> list[Example]:
        return [Example([self._demonstration(row, data)]) for row in rows]

    def pairs(self, rows: list[Fields], data: DataConfig) -> list[Example]:
        """Each response's tokens are its actions."""
        examples = []
        for row in rows:
            prompt, *responses = self._pair(row, data)
            examples.append(
                Example([self._reply(prompt, r, row) for r in responses], row.number("margin", 0.0))
            )
        return examples

    def scored_pairs(self, rows: list[Fields], data: DataConfig) -> list[Example]:
        """The ids that a reward model is given later, then one stand-in action, so that the last id's state is read."""
        examples = []
        for row in rows:
            prompt, *responses = self._pair(row, data)
            if isinstance(prompt, str):
                encoded = encode_texts(
                    self.tokenizer, [prompt + as_text(response) for response in responses]
                )
            else:
                encoded = encode_chats(
                    self.tokenizer, [prompt + _as_reply(response) for response in responses]
                )
            episodes = [
                Episode([*tokens, 0], [False] * len(tokens) + [True], [0.0]) for tokens in encoded
            ]
            examples.append(Example(episodes, row.number("margin", 0.0)))
        return examples

    def _pair(self, row: Fields, data: DataConfig) -> tuple[Content, Content, Content]:
        prompt, chosen, rejected = row.pair()
        if isinstance(prompt, str) and row.prompt_column is None:
            return prompt, chosen, rejected  # whole exchanges as text bring their own markup
        return self._prepared(prompt, row, data), chosen, rejected

    def _prepared(self, prompt: Content, row: Fields, data: DataConfig) -> Content:
        prompt = with_template(prompt, row, data)
        return as_chat(prompt, row, data, self.tokenizer) or prompt

    def _demonstration(self, row: Fields, data: DataConfig) -> Episode:
        if not row.has(data.completion_column) and data.completion_column == "completion":
            if (conversation := row.conversation()) is not None:
                messages: Any = self._prepared(conversation, row, data)
                return self._chat(messages, 0, row)
            if row.has("text") and row.prompt_column is None:
                return self._text("", as_text(row.content("text", "data.completion_column")), row)
        completion = row.content(data.completion_column, "data.completion_column")
        return self._reply(self._prepared(row.prompt(), row, data), completion, row)

    def _reply(self, prompt: Content, response: Content, row: Fields) -> Episode:
        if isinstance(prompt, str):
            return self._text(prompt, as_text(response), row)
        return self._chat(prompt + _as_reply(response), len(prompt), row)

    def _text(self, prompt: str, completion: str, row: Fields) -> Episode:
        own, tokens = encode_texts(self.tokenizer, [prompt, prompt + completion])
        start = common_length(own, tokens)  # a token that spans the join belongs to the completion
        return self._episode(tokens, [index >= start for index in range(len(tokens))], row)

    def _chat(self, messages: Messages, first: int, row: Fields) -> Episode:
        """The actions are the assistant's turns from message `first` on, each with the token that ends it."""

        def render(count: int, opens_reply: bool = False) -> str:
            options = row.chat_options() | {"add_generation_prompt": opens_reply}
            return render_chats(self.tokenizer, [messages[:count]], **options)[0]

        text = render(len(messages))
        encoded = self.tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        tokens, ends = encoded["input_ids"], [end for _, end in encoded["offset_mapping"]]
        actions = [False] * len(tokens)
        for turn in range(max(first, 1), len(messages)):
            if messages[turn]["role"] != "assistant":
                continue
            # A template may open a reply with more than it keeps of a finished one, such as an empty thought.
            start = common_length(render(turn, opens_reply=True), text)
            content = messages[turn]["content"].rpartition("</think>")[2].strip()
            if (content_at := text.find(content, start)) < 0:
                raise row.fault(
                    f"the chat template rewrites message {turn + 1}, so its tokens cannot be found."
                )
            content_end, turn_end = content_at + len(content), len(render(turn + 1))
            for index in (
                index for index, end in enumerate(ends) if start < end <= max(turn_end, content_end)
            ):
                actions[index] = True
                if ends[index] > content_end and tokens[index] in self.eos_ids:
                    break
        return self._episode(tokens, actions, row)

    def _episode(self, tokens: list[int], actions: list[bool], row: Fields) -> Episode:
        """Up to the last action, and with an EOS if that is none: a model that never saw one would never stop."""
        actions = [False, *actions[1:]]
        if not any(actions):
            raise row.fault(
                "it has no assistant turn or completion to learn from. Add one, or remove the row."
            )
        end = len(actions) - actions[::-1].index(True)
        eos = (
            min(self.eos_ids)
            if self.tokenizer.eos_token_id is None
            else self.tokenizer.eos_token_id
        )
        added = [] if tokens[end - 1] in self.eos_ids else [eos]
        actions = actions[:end] + [True] * len(added)
        return Episode(tokens[:end] + added, actions, [0.0] * sum(actions))


def _as_reply(response: Content) -> Messages:
    return [{"role": "assistant", "content": response}] if isinstance(response, str) else response
