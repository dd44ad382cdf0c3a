"""Sampling through the model's own `generate` and cache, for architectures that the fast path cannot serve."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import (
    GenerationConfig,
    LogitsProcessorList,
    PreTrainedModel,
    StoppingCriteriaList,
)

from rlhf.inference.sampling import FollowUps, Response, StopRule, choose_tokens
from rlhf.inference.sampler_model import InferenceCopy


@dataclass
class PlainSampler:
    weights: InferenceCopy
    stop: StopRule
    device: torch.device
    max_rows: int

    def sample(
        self,
        responses: list[Response],
        temperature: float,
        on_progress: Callable[[int], bool],
        follow_ups: FollowUps | None = None,
    ) -> None:
        def goes_on() -> bool:
            return on_progress(sum(response.ending is not None for response in responses))

        with self.weights.current() as model:
            # `generate` fills in whatever a call leaves unset from the checkpoint's defaults.
            defaults, model.generation_config = model.generation_config, GenerationConfig()
            try:
                ready = responses
                while ready and goes_on():
                    # Only prompts of one length share a batch: not every architecture ignores padding.
                    for _, equal in itertools.groupby(
                        sorted(ready, key=self._shape), key=self._shape
                    ):
                        while (rows := list(itertools.islice(equal, self.max_rows))) and goes_on():
                            self._generate(model, rows, temperature, goes_on)
                    ready = follow_ups.poll(patience=True) if follow_ups else []
            finally:
                model.generation_config = defaults

    def _shape(self, response: Response) -> tuple[int, int]:
        return len(response.prompt), self.stop.limit(response)

    def _generate(
        self,
        model: PreTrainedModel,
        rows: list[Response],
        temperature: float,
        goes_on: Callable[[], bool],
    ) -> None:
        uniforms = iter(
            torch.stack([row.uniforms(self.stop.max_new_tokens) for row in rows], 1).to(self.device)
        )

        def force_our_choice(_: Tensor, logits: Tensor) -> Tensor:
            tokens, logprobs = choose_tokens(logits, next(uniforms), temperature)
            for row, token, logprob in zip(rows, tokens.tolist(), logprobs.tolist(), strict=True):
                if row.ending is None:
                    self.stop.extend(row, token, logprob)
            return torch.full_like(logits, -torch.inf).scatter(-1, tokens[:, None], 0.0)

        def all_ended(*_: Tensor, **__: object) -> Tensor:
            done = not goes_on() or all(row.ending is not None for row in rows)
            return torch.full((len(rows),), done, device=self.device)

        prompts = torch.tensor([row.prompt for row in rows], device=self.device)
        model.generate(
            input_ids=prompts,
            attention_mask=torch.ones_like(prompts),
            generation_config=GenerationConfig(
                max_new_tokens=self.stop.limit(rows[0]), do_sample=False, pad_token_id=0
            ),
            logits_processor=LogitsProcessorList([force_our_choice]),
            stopping_criteria=StoppingCriteriaList([all_ended]),
            synced_gpus=False,
        )
