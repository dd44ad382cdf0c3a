"""Settle `update.microbatch_tokens=auto`, by measuring a few passes on the device."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from transformers import PretrainedConfig

from rlhf.core.generator import Generator
from rlhf.core.microbatches import LocalMicrobatch, MicrobatchRunner
from rlhf.core.optimizer import Optimizer
from rlhf.data.episode import Episode
from rlhf.data.sets import EncodedSet
from rlhf.distributed.parallelize import accumulating
from rlhf.distributed.tensors import local_shard
from rlhf.inference.engine import DecodeEngine
from rlhf.inference.plain_samplers import GenerateSampler, PaddedSampler
from rlhf.kernels.cuda.attention import FLASH_PAGE_SIZE, HAS_PAGED_FLASH
from rlhf.models.actor_critic import PolicyNetwork, Trainable, trained_parameters
from rlhf.models.head import Entropy
from rlhf.models.structure import checkpoint_activations, is_checkpointed, transformer_layers
from rlhf.models.teacher import LocalTeacher
from rlhf.utils.devices import memory_advice

logger = logging.getLogger(__name__)

# The rest is left for the gaps between the allocator's blocks, and for libraries such as NCCL.
USABLE_SHARE = 0.9
# A larger microbatch is no faster.
MOST_TOKENS = 16384
# The steps are coarse, so that a little more or less free memory seldom changes the choice.
_SIZES = (256, 512, 1024, 1536, 2048, 3072, 4096, 6144, 8192, 12288, MOST_TOKENS)
_FIRST_SIZE = 512
MEASURED_ROWS = 256
_STATE_BYTES_PER_PARAMETER = {"adamw": 8, "adamw_8bit": 2, "muon": 8}
_ADVICE = (
    "Not even a small microbatch fits beside the models. Add `run.dry=true` to see where the "
    "memory goes, and the smallest change that makes the run fit."
)


class SamplingNeeds(NamedTuple):
    """A sampler's bytes: `fixed`, and those for each response in flight and each cached token."""

    fixed: float
    per_row: float
    per_token: float


def longest_row(rows: EncodedSet[Any]) -> int:
    """Return the tokens of the longest among the first rows, which stand for all."""
    return max(rows[index].size for index in rows.first(MEASURED_ROWS))


def fit_to_memory(
    networks: Sequence[Trainable],
    runner: MicrobatchRunner[Any],
    longest: int,
    optimizer: Optimizer,
    entropy: Entropy = Entropy.SKIP,
    generator: Generator | None = None,
    teacher: LocalTeacher | None = None,
) -> None:
    """Fit the microbatch, and the sampler's rows, to the rank that has the least free memory.

    Every rank must call this, before the optimiser has any state. It does so only once.

    Args:
        networks: Those that learn, the policy first.
        longest: The tokens of the longest sequence to expect.
        teacher: One that runs within the update.
    """
    if not runner.is_auto:
        return
    runner.is_auto = False
    world = runner.world
    modules: list[Any] = [network.module for network in networks]
    weights = [weight for module in modules for weight in trained_parameters(module).values()]
    num_trained = sum(local_shard(weight).numel() for weight in weights)
    state_bytes = _STATE_BYTES_PER_PARAMETER[optimizer.options.name] * num_trained
    room = min(world.gather(usable_bytes(world.device) - state_bytes))
    update_room = min(world.gather(room - 4 * num_trained))  # the gradients come and go

    choices = []
    sampler = generator and generator.sampler
    if generator and isinstance(sampler, DecodeEngine | PaddedSampler | GenerateSampler):
        needs = _sampling_needs(generator, longest)
        runs_beside_update = generator.options.max_staleness > 0
        cache_room = (update_room - needs.fixed) / 2 if runs_beside_update else room - needs.fixed
        full_row = longest + FLASH_PAGE_SIZE
        is_paged = isinstance(sampler, DecodeEngine)
        # A paged cache lets rows in by what they hold, which is seldom all that they may.
        row_bytes = needs.per_row + needs.per_token * (FLASH_PAGE_SIZE if is_paged else full_row)
        # The cache also holds a prompt whose responses wait.
        spare_room = cache_room - needs.per_token * full_row
        sampler.max_rows = max(1, min(sampler.max_rows, int(spare_room / row_bytes)))
        num_cached = (sampler.max_rows + 1) * full_row
        fixed = needs.fixed + sampler.max_rows * needs.per_row
        if isinstance(sampler, DecodeEngine):
            fitting = int((cache_room + needs.fixed - fixed) / needs.per_token)
            if runs_beside_update or fitting < num_cached:
                fitting = num_cached = max(min(fitting, num_cached), 2 * full_row)
                choices.append(f"a cache of {num_cached:,} tokens")
            sampler.cache_rows, sampler.cache_tokens = sampler.max_rows, fitting
        if runs_beside_update:
            update_room -= fixed + num_cached * needs.per_token
        choices.append(f"{sampler.max_rows} responses in flight")

    trial = TrialPasses(networks, runner, entropy, longest, teacher)
    # Under `parallel.context`, a rank holds only its share of a sequence.
    group = getattr(runner.collator, "group", None)
    share = math.ceil(longest / (group.size if group else 1))
    can_batch = all(each.capabilities.packing or each.capabilities.padding for each in modules)
    most = MOST_TOKENS if can_batch else longest
    models = [module.model for module in modules]
    can_recompute = all(transformer_layers(each) and not is_checkpointed(each) for each in models)
    with world.phase("sizing"), memory_advice(_ADVICE):
        trial.hold_gradients()
        num_tokens = largest_fitting(trial.measure, update_room, share, most)
        if num_tokens < share and can_recompute:
            for model in models:
                checkpoint_activations(model, "model")
            choices.append("activation checkpointing")
            num_tokens = largest_fitting(trial.measure, update_room, share, most)
    for weight in weights:
        weight.grad = None
    runner.set_token_budget(num_tokens)
    choices.insert(0, f"{num_tokens:,} tokens a microbatch")
    logger.info("Sized to the free memory: %s.", ", ".join(choices))
    if num_tokens < share:
        logger.warning(
            "A sequence of %d tokens may not fit. `run.dry=true` names a change that helps.",
            longest,
        )


def usable_bytes(device: torch.device) -> float:
    """Return how much this process can allocate on the device, beyond what it has."""
    free, total = torch.cuda.mem_get_info(device)
    capacity = free + torch.cuda.memory_reserved(device)
    if torch.are_deterministic_algorithms_enabled():
        capacity -= capacity % (total // 16)  # A resume must make the same choices.
    return USABLE_SHARE * capacity - torch.cuda.memory_allocated(device)


def largest_fitting(measure: Callable[[int], float], room: float, longest: int, most: int) -> int:
    """Return the largest microbatch that needs at most `room` bytes, or else the smallest.

    Args:
        measure: Runs a microbatch of so many tokens, and returns the bytes that it needed.
        longest: The tokens of the longest sequence, which is one of the sizes that are tried.
        most: No larger size is tried, unless it is `longest`.
    """
    sizes = sorted({size for size in _SIZES if size <= most} | {max(longest, _SIZES[0])})
    needs = {0: 0.0}
    size = min(_FIRST_SIZE, sizes[-1])
    while True:
        need = measure(size)
        # Memory grows at most in proportion to the tokens, so this size fits for certain.
        certain = size * room / need if need > 0 else math.inf
        if need > room:
            fitting = max(certain, *needs)
            return max([option for option in sizes if option <= fitting], default=sizes[0])
        if certain >= sizes[-1]:
            return sizes[-1]
        # A part of the need is fixed, so more may fit. A trial at most doubles the size.
        previous = max(needs)
        slope = (need - needs[previous]) / (size - previous)
        likely = size + (room - need) / slope if previous and slope > 0 else math.inf
        needs[size] = need
        next_size = max(certain, min(likely, 2 * size))
        larger = [option for option in sizes if size < option <= next_size]
        if not larger:
            return size
        size = larger[-1]


@dataclass
class TrialPasses:
    """Runs the networks forward and backward on made-up tokens. No weight changes.

    Attributes:
        longest: The most tokens in a sequence.
        teacher: One that the policy is compared with over the whole vocabulary.
    """

    networks: Sequence[Trainable]
    runner: MicrobatchRunner[Episode]
    entropy: Entropy
    longest: int
    teacher: LocalTeacher | None = None

    def hold_gradients(self) -> None:
        """Allocate the gradients, which every microbatch but the first finds in memory."""
        for network in self.networks:
            for weight in trained_parameters(network.module).values():
                weight.grad = torch.zeros_like(weight)

    def measure(self, num_tokens: int) -> float:
        """Return the most bytes that a microbatch adds on any rank. Every rank must call this."""
        world = self.runner.world
        before = torch.cuda.memory_allocated(world.device)
        torch.cuda.reset_peak_memory_stats(world.device)
        try:
            self.run(num_tokens)
        except torch.OutOfMemoryError:
            if not self.runner.can_retry:
                raise
            return math.inf
        return max(world.gather(torch.cuda.max_memory_allocated(world.device) - before))

    def run(self, num_tokens: int) -> None:
        """Add the gradient of one microbatch of this many tokens. Every rank must call this."""
        num_episodes = math.ceil(num_tokens / self.longest)
        length = num_tokens // num_episodes
        # The first three tokens keep the episodes from sharing a prefix.
        networks: Sequence[Any] = self.networks
        base = min(16, networks[0].module.model.get_input_embeddings().weight.shape[0])
        episodes = [
            Episode(
                tokens=[row // base**place % base for place in range(3)] + [1] * (length - 2),
                actions=[False] + [True] * length,
                logprobs=[0.0] * length,
            )
            for row in range(num_episodes)
        ]
        rows = list(range(num_episodes))
        microbatch = LocalMicrobatch(rows, self.runner.collator.collate(episodes, rows), True)
        for network in self.networks:
            options: dict[str, Any] = {}
            if isinstance(network.module, PolicyNetwork):
                targets = self.teacher.targets(microbatch.inputs) if self.teacher else None
                options = {"entropy": self.entropy, "teacher": targets}
            with accumulating(network.wrapped, is_last=True):
                outputs = self.runner.forward(network.wrapped, microbatch, **options)
                grids = (outputs.logprobs, outputs.entropy, outputs.values, outputs.divergence)
                self.runner.backward(torch.stack([g.sum() for g in grids if g is not None]).sum())


def _sampling_needs(generator: Generator, longest: int) -> SamplingNeeds:
    """Bound them from the model's shape, since a trial would have to capture CUDA graphs."""
    policy = generator.policy
    precision = policy.precision
    skeleton = policy.actor.weights.new_skeleton()
    copy_bytes = sum(
        weight.numel() * precision.compute_dtype(module).itemsize
        for module in skeleton.modules()
        for weight in module.parameters(recurse=False)
    )
    # Sampling ahead holds the version in use, and those that wait for their turn.
    num_copies = 1 + generator.options.max_staleness
    shape: Any = skeleton.config.get_text_config()
    token_bytes = _cached_numbers(shape) * precision.matmul_dtype.itemsize
    mlp_width = getattr(shape, "intermediate_size", None) or 4 * shape.hidden_size
    layer_bytes = 4 * (3 * mlp_width + 8 * shape.hidden_size)
    # A response that was evicted is prefilled whole.
    prefill_bytes = max(policy.loader.token_budget, longest) * (2 * token_bytes + layer_bytes)
    logit_bytes = 4 * 4 * shape.vocab_size  # choosing a token takes four copies in float32
    gathered_bytes = 0
    is_capped = bool(getattr(shape, "attn_logit_softcapping", None))
    if not (HAS_PAGED_FLASH and precision.is_bf16) or is_capped:
        # A layer then gathers each row's pages at the longest row's width, in and out of a graph.
        gathered_bytes = 2 * (longest + FLASH_PAGE_SIZE) * token_bytes // shape.num_hidden_layers
    fixed = num_copies * copy_bytes + prefill_bytes
    return SamplingNeeds(fixed, logit_bytes + gathered_bytes, token_bytes)


def _cached_numbers(shape: PretrainedConfig) -> int:
    """Return the keys and values of one token, over all layers."""
    heads = getattr(shape, "num_attention_heads", 1)
    key_heads = getattr(shape, "num_key_value_heads", None) or heads
    head_dim = getattr(shape, "head_dim", None) or shape.hidden_size // heads
    key_dim = getattr(shape, "qk_head_dim", None) or head_dim
    value_dim = getattr(shape, "v_head_dim", None) or head_dim
    return shape.num_hidden_layers * key_heads * (key_dim + value_dim)
