"""A reward model as a reward. It is given text, never the policy's token ids."""

import math

from rlhf.data.chat import encode_chats, encode_texts
from rlhf.data.episode import Episode
from rlhf.data.prompts import Prompt
from rlhf.distributed.world import World
from rlhf.errors import UserError
from rlhf.models.reward_model import RewardModel
from rlhf.rewards.base import RewardResult


class ModelScorer:
    """Scores each prompt with its response, as the model's own tokenizer encodes them."""

    name = "reward.model"

    def __init__(self, model: RewardModel, world: World) -> None:
        self.model = model
        self._world = world
        self.fingerprint = model.fingerprint

    def score(
        self, prompts: list[Prompt], episodes: list[Episode], step: int
    ) -> list[RewardResult]:
        with self._world.propagate_errors():
            sequences = list(map(self._encode, prompts, episodes))
        scores = self.model.score(sequences)
        with self._world.propagate_errors():
            for episode, score in zip(episodes, scores, strict=True):
                if not math.isfinite(score):
                    raise UserError(
                        f"reward.model scored {episode.response[:200]!r} as {score}. "
                        "Check its weights."
                    )
        return [RewardResult(score) for score in scores]

    def _encode(self, prompt: Prompt, episode: Episode) -> list[int]:
        tokenizer = self.model.tokenizer
        if prompt.messages is not None and tokenizer.chat_template:
            (tokens,) = encode_chats(tokenizer, [prompt.with_reply(episode.transcript.messages)])
        else:
            # A continuation brings its own leading space; a chat turn does not.
            is_continuation = prompt.messages is None or prompt.is_prefilled
            separator = "" if is_continuation else "\n\n"
            contents = [message["content"] for message in episode.transcript.messages]
            (tokens,) = encode_texts(tokenizer, [separator.join([prompt.text, *contents])])
        if len(tokens) > self.model.context:
            raise UserError(
                f"A prompt with its response is {len(tokens)} tokens for reward.model, which takes "
                f"{self.model.context}. Lower data.max_prompt_tokens or rollout.max_new_tokens."
            )
        return tokens
