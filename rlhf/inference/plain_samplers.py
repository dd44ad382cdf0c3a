"""The samplers of models that our decode engine cannot serve."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from transformers import (
    GenerationConfig,
    LogitsProcessorList,
    PreTrainedModel,
    StoppingCriteriaList,
)

from rlhf.inference.sampler_model import SamplerModel
from rlhf.inference.sampling import (
    NO_LIMITS,
    FollowUps,
    Limits,
    OnProgress,
    Response,
    StopRule,
    TokenChooser,
)
from rlhf.kernels.cpu.delta import fuse_delta_steps
from rlhf.models.layouts.padding import PaddedDecoder
from rlhf.models.longrope import rereading_whole

# Dropping rows copies the whole cache, so it waits until this share of them has ended.
_DROP_SHARE = 1 / 8
# A prefill keeps no activations for a backward pass, so it takes this many microbatches' tokens.
_PREFILL_MICROBATCHES = 16


def _next_uniforms(batch: list[Response], stop: StopRule) -> Tensor:
    """Return the random numbers (steps, responses), from each response's next token on."""
    streams = [each.uniforms(stop.max_new_tokens).roll(-len(each.tokens)) for each in batch]
    return torch.stack(streams, 1)


@dataclass
class GenerateSampler:
    """Lets `generate` run the model, while we choose each token as our engine would."""

    model: SamplerModel
    stop: StopRule
    max_rows: int

    def sample(
        self,
        responses: list[Response],
        temperature: float,
        on_progress: OnProgress,
        follow_ups: FollowUps | None = None,
        limits: Limits = NO_LIMITS,
    ) -> None:
        """Fill in the responses. See `Sampler.sample`."""
        chooser = TokenChooser(self.stop, temperature, limits)
        num_ended = 0
        with self.model.loaded() as model, rereading_whole(model):
            # `generate` fills in whatever a call leaves unset from the checkpoint's defaults.
            model.generation_config = GenerationConfig()
            while responses:
                for batch in self._batches(responses, chooser.stop):
                    if not on_progress(num_ended):
                        return
                    self._generate(model, batch, chooser, partial(on_progress, num_ended))
                    num_ended += len(batch)
                responses = follow_ups.poll(True) if follow_ups else []

    def _batches(self, responses: list[Response], stop: StopRule) -> Iterator[list[Response]]:
        """Only prompts of one length share a batch, as not every architecture ignores padding."""

        def shape(response: Response) -> tuple[int, int]:
            return len(response.context), stop.room(response)

        for _, alike in itertools.groupby(sorted(responses, key=shape), key=shape):
            while batch := list(itertools.islice(alike, self.max_rows)):
                yield batch

    def _generate(
        self,
        model: PreTrainedModel,
        batch: list[Response],
        chooser: TokenChooser,
        should_continue: Callable[[], bool],
    ) -> None:
        device = self.model.device
        uniforms_by_step = iter(_next_uniforms(batch, chooser.stop).to(device))

        def force_our_choice(_: Tensor, logits: Tensor) -> Tensor:
            choices = chooser.choose(logits, next(uniforms_by_step), batch)
            chooser.record(batch, [choices])
            return torch.full_like(logits, -torch.inf).scatter(-1, choices.tokens[:, None], 0.0)

        def is_done(*_: Tensor, **__: object) -> Tensor:
            all_ended = all(response.ending is not None for response in batch)
            return torch.full((len(batch),), all_ended or not should_continue(), device=device)

        prompts = torch.tensor([response.context for response in batch], device=device)
        model.generate(
            input_ids=prompts,
            attention_mask=torch.ones_like(prompts),
            generation_config=GenerationConfig(
                max_new_tokens=chooser.stop.room(batch[0]), do_sample=False, pad_token_id=0
            ),
            logits_processor=LogitsProcessorList([force_our_choice]),
            stopping_criteria=StoppingCriteriaList([is_done]),
            synced_gpus=False,
        )


@dataclass
class PaddedSampler:
    """Samples prompts of any length together. Each is computed once for all its responses.

    Attributes:
        model: The policy, with stock attention.
        stop: Says when a response ends.
        max_rows: The most responses in a batch.
        microbatch_tokens: Bounds the prompt tokens of a batch.
    """

    model: SamplerModel
    stop: StopRule
    max_rows: int
    microbatch_tokens: int

    def sample(
        self,
        responses: list[Response],
        temperature: float,
        on_progress: OnProgress,
        follow_ups: FollowUps | None = None,
        limits: Limits = NO_LIMITS,
    ) -> None:
        """Fill in the responses. See `Sampler.sample`."""
        chooser = TokenChooser(self.stop, temperature, limits)
        num_ended = 0

        def report(ended_before: int, ended_in_batch: int) -> bool:
            return on_progress(ended_before + ended_in_batch)

        with self.model.loaded() as model:
            fuse_delta_steps(model)
            context = getattr(model.config.get_text_config(), "max_position_embeddings", None)
            while responses:
                for batch in self._batches(responses, chooser.stop, context or math.inf):
                    if not on_progress(num_ended):
                        return
                    self._decode(model, batch, chooser, partial(report, num_ended))
                    num_ended += len(batch)
                responses = follow_ups.poll(True) if follow_ups else []

    def _batches(
        self, responses: list[Response], stop: StopRule, context: float
    ) -> Iterator[list[Response]]:
        """Group the responses, longest prompt first. No padded row outgrows the `context`."""
        budget = _PREFILL_MICROBATCHES * self.microbatch_tokens
        batch: list[Response] = []
        num_prompts = 0
        for response in sorted(responses, key=lambda each: (-len(each.context), each.context)):
            if batch:
                width = len(batch[0].context)
                if response.context != batch[-1].context:
                    num_prompts += 1
                is_full = len(batch) == self.max_rows or num_prompts * width > max(budget, width)
                if is_full or width + stop.room(response) > context:
                    yield batch
                    batch = []
            if not batch:
                num_prompts = 1
            batch.append(response)
        yield batch

    def _decode(
        self,
        model: PreTrainedModel,
        batch: list[Response],
        chooser: TokenChooser,
        on_progress: Callable[[int], bool],
    ) -> None:
        device = self.model.device
        by_prompt = itertools.groupby(batch, key=lambda response: response.context)
        groups = [list(group) for _, group in by_prompt]
        decoder = PaddedDecoder(model, [group[0].context for group in groups], device)
        decoder.select([index for index, group in enumerate(groups) for _ in group])
        uniforms = _next_uniforms(batch, chooser.stop).to(device)

        rows = batch
        for step in range(chooser.stop.max_new_tokens):
            choices = chooser.choose(decoder.logits, uniforms[step], rows)
            chooser.record(rows, [choices])
            tokens = choices.tokens
            open_rows = [index for index, response in enumerate(rows) if response.ending is None]
            if not open_rows or not on_progress(len(batch) - len(open_rows)):
                return
            if len(open_rows) <= (1 - _DROP_SHARE) * len(rows):
                decoder.select(open_rows)
                rows = [rows[index] for index in open_rows]
                tokens = tokens[open_rows]
                uniforms = uniforms[:, open_rows]
            decoder.step(tokens)
