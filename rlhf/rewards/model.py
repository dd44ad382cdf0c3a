"""A reward model as a reward. It is given text in its own format, never the policy's token ids."""

import logging
import math
from collections.abc import Iterable

from rlhf.checkpoint.run_folder import read_settings
from rlhf.comparison.reward_models import origin, shortfall
from rlhf.config.schema import RewardSource
from rlhf.config.schema.reward import FORMATS
from rlhf.data.episode import Episode
from rlhf.data.messages import Messages
from rlhf.data.prompts import Prompt
from rlhf.data.reading import Reading, shown
from rlhf.distributed.world import World
from rlhf.errors import UserError
from rlhf.models.loading.loader import ModelLoader
from rlhf.models.loading.pretrained import Pretrained
from rlhf.models.reward_model import (
    RewardModel,
    label_index,
    reading_of,
    scored_context,
    stored_reading,
)
from rlhf.rewards.base import RewardResult

logger = logging.getLogger(__name__)

_NO_REPLY = [{"role": "assistant", "content": ""}]


class ModelScorer:
    """Scores each prompt with its response. Making one loads no weights."""

    name = "reward.model"

    def __init__(self, source: Pretrained, options: RewardSource, world: World) -> None:
        if options.format not in FORMATS:
            raise UserError(f"reward.format={options.format}: choose one of {', '.join(FORMATS)}.")
        self.source = source
        self.fingerprint = ""
        self._options = options
        self._world = world
        self._label = label_index(source, options.label)
        self._tokenizer = source.tokenizer()
        self._context = scored_context(source, self._tokenizer)
        self.model: RewardModel | None = None
        name, format = options.model or source.name, options.format
        is_guess = format == "auto" and stored_reading(source) is None
        if is_guess and (run := origin(name)) and read_settings(run[0]).get("data.chat") is False:
            format, is_guess = "text", False
        self._reading = None if format == "policy" else reading_of(source, self._tokenizer, format)
        if options.format == "auto":
            how = "That is how it was trained."
            if is_guess:
                how = "It records no format, so if it was trained on another, set its `format`."
            logger.info("The reward model %s reads %s. %s", name, self._reading, how)
        if warning := shortfall(name):
            logger.warning("%s", warning)

    def check_rows(self, prompts: Iterable[Prompt], max_new_tokens: int) -> None:
        """Refuse a prompt that its template does not take, or that leaves a response no room."""
        for prompt in prompts:
            size = len(self._encode(prompt, _NO_REPLY))
            if size + max_new_tokens > self._context and not self._options.truncate:
                raise UserError(
                    f"{self.source.name} takes {self._context} tokens. It needs {size} for the "
                    f"prompt {prompt.text[:60]!r}, and a response may have {max_new_tokens}. Lower "
                    "data.max_prompt_tokens or rollout.max_new_tokens, or cut what is too long "
                    "with reward.truncate=true (for a term or a judge, its own `truncate`)."
                )

    def load(self, loader: ModelLoader) -> None:
        """Load the weights, unless that is done. Every rank must call this."""
        if self.model is None:
            self.model = loader.load_reward_model(self.source, self._label)
            self.fingerprint = self.model.fingerprint + (
                repr(self._reading) if self._reading else ""
            )

    def reads(self, prompt: Prompt, episode: Episode) -> str:
        """Return all that the model is given for an episode, as text."""
        return shown(self._tokenizer, self._fitted(prompt, episode)[0])

    def score(
        self, prompts: list[Prompt], episodes: list[Episode], step: int
    ) -> list[RewardResult]:
        assert self.model is not None
        with self._world.propagate_errors():
            fitted = list(map(self._fitted, prompts, episodes))
        scores = self.model.score([tokens for tokens, _ in fitted])
        with self._world.propagate_errors():
            for episode, score in zip(episodes, scores, strict=True):
                if not math.isfinite(score):
                    raise UserError(
                        f"reward.model scored {episode.response[:200]!r} as {score}. "
                        "Check its weights."
                    )
        return [
            RewardResult(None if failure else score, failure=failure, may_stop=False)
            for score, (_, failure) in zip(scores, fitted, strict=True)
        ]

    def _fitted(self, prompt: Prompt, episode: Episode) -> tuple[list[int], str | None]:
        """Return tokens that fit the model, and the failure if they were cut without leave."""
        tokens = self._encode(prompt, episode.transcript.messages)
        if len(tokens) <= self._context:
            return tokens, None
        # Its tokenizer may be finer than the policy's, which the start of the run cannot know.
        failure = (
            f"takes {self._context} tokens, and a prompt with its response has {len(tokens)} of "
            "its own. Lower rollout.max_new_tokens, or cut such texts with reward.truncate=true"
        )
        tokens = self._encode(prompt, episode.transcript.messages, cut_to=self._context)
        return tokens, None if self._options.truncate else failure

    def _encode(self, prompt: Prompt, reply: Messages, cut_to: int | None = None) -> list[int]:
        is_chat = prompt.messages is not None
        both_chat = is_chat and self._tokenizer.chat_template
        reading = self._reading or Reading("chat" if both_chat else "text")
        goes_on = not is_chat or prompt.is_prefilled
        question = reading.question(prompt)
        return reading.encode(self._tokenizer, question, reply, goes_on, cut_to=cut_to)
