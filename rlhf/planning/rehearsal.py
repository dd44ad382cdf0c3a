"""Build a run as `rlhf.train` does, on a fake device and fake ranks, and take one step of it."""

import logging
import math
import os
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

from rlhf.config.keys import with_changes
from rlhf.core.microbatches import Forward, LocalMicrobatch, MicrobatchRunner, TokenScores
from rlhf.core.prefetch import Prefetcher
from rlhf.core.sizing import TrialPasses
from rlhf.core.trainer import Trainer
from rlhf.data.episode import Episode
from rlhf.distributed.tensors import local_shard
from rlhf.models.actor_critic import Trainable, trained_parameters
from rlhf.models.head import Entropy
from rlhf.models.structure import is_checkpointed
from rlhf.models.teacher import LocalTeacher
from rlhf.planning.fake_device import fake_device
from rlhf.planning.ledger import (
    BUCKETS,
    FROZEN,
    GRADIENTS,
    OPTIMIZER,
    SAMPLER_WEIGHTS,
    TRAINED,
    Ledger,
)
from rlhf.planning.stand_ins import MirroredWorld, NoServers, PlannedLoader, stand_in_models
from rlhf.planning.workload import LongestResponses, Workload
from rlhf.run.plan import build, prepare
from rlhf.run.settle import settle_training
from rlhf.supervised.trainer import SupervisedTrainer
from rlhf.utils.devices import PLANNED_CPU, PLANNED_GPU


@dataclass(frozen=True)
class Footprint:
    """What one rank needs in a step. Every size is in bytes.

    Attributes:
        phases: The parts of the device's memory, at the peak of each phase.
        exchanged: What the rank receives from other ranks in each phase of a whole step.
        offloaded: The most that it holds on the host of offloaded weights and activations.
        loading: About the most that it holds on the host while it loads a model.
        checkpoint: The size of a checkpoint, over all ranks.
        checkpoint_share: This rank's part of that.
        microbatch_tokens: The token budget, which the run may have chosen itself.
        rows_in_flight: The sampler's limit, likewise, or None if the ranks do not sample.
        recomputes: Whether activations are checkpointed.
    """

    phases: dict[str, dict[str, int]]
    exchanged: dict[str, int]
    offloaded: int
    loading: int
    checkpoint: int
    checkpoint_share: int
    microbatch_tokens: int
    rows_in_flight: int | None
    recomputes: bool

    @property
    def peak(self) -> int:
        return max(sum(parts.values()) for parts in self.phases.values())


def rehearse(workload: Workload, capacity: int) -> Footprint:
    """Take a step on devices of `capacity` bytes. No weights are read, and nothing is kept."""
    config = workload.config
    device = PLANNED_GPU if config.hardware == "gpu" else PLANNED_CPU
    ledger = Ledger()
    world = MirroredWorld(workload.num_ranks, device, ledger)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        stack.enter_context(patch.dict(os.environ, RLHF_CACHE_DIR=str(folder / "cache")))
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable()
        stack.enter_context(fake_device(device, ledger, capacity, world.size))
        config = workload.stand_in_config(folder)
        if config.hardware == "cpu":  # the host is the device, so offloading saves nothing
            config = with_changes(config, {"parallel.offload": False})
        config = settle_training(config, world)
        plan = prepare(config, world, stand_in_models(config))
        servers = {"open_sampler": lambda stop: (None, NoServers())} if config.vllm.urls else {}
        loop = stack.enter_context(build(plan, PlannedLoader(config, world), **servers))
        assert isinstance(loop, Trainer | SupervisedTrainer)
        return _take_step(loop, workload, ledger)


def _take_step(loop: Trainer | SupervisedTrainer, workload: Workload, ledger: Ledger) -> Footprint:
    """Take a step that is cut down to the passes that decide its memory."""
    longest, sampler, teacher = workload.sequence_tokens, None, None
    if isinstance(loop, Trainer):
        policy, updater = loop.policy, loop.updater
        updater.options = replace(updater.options, epochs=1, minibatches=1, target_kl=None)
        updater.skips_idle_rows = False  # in the worst case, every row has an advantage
        updater.rate = None  # Fake weights never move, and its pass needs less than the update.
        networks: list[Trainable] = [each for each in (policy.actor, policy.critic) if each]
        entropy = updater.objective.entropy
        trial = TrialPasses(networks, policy.runner, entropy, longest, policy.teacher_in_loss)
        runner = policy.runner = _FirstMicrobatches(trial, workload, ledger)
        if policy.teacher is not None:
            policy.teacher = replace(policy.teacher, runner=runner)
            teacher = policy.teacher.teacher
        if isinstance(loop.source, Prefetcher):  # `_phases` adds its thread's peak to the others
            loop.source = loop.source.source
    else:
        networks = [loop.learner.model]
        trial = TrialPasses(networks, loop.learner.runner, Entropy.SKIP, longest)
        runner = _FirstMicrobatches(trial, workload, ledger)
        loop.learner = replace(loop.learner, runner=runner)
    for network in networks:
        ledger.name([*network.module.parameters(), *network.module.buffers()], TRAINED)
    ledger.name_the_rest(FROZEN)

    # From the second step on, the optimiser's state is there throughout.
    ledger.phase = "update"
    trial.hold_gradients()
    runner.name_gradients()
    loop.optimizer.step()
    ledger.name_the_rest(OPTIMIZER)
    ledger.exchanged.clear()

    if isinstance(loop, Trainer):
        sampler = loop.generator.sampler
        loop.generator.sampler = LongestResponses(sampler, workload)
        loop.policy.version = 1
        loop.generator.publish()
    loop.take_step(2)

    saved = [tensor for _, tensor in loop.optimizer.tensors()]
    phases = _phases(ledger, 0 if sampler is None else workload.config.rollout.max_staleness)
    actor: Any = networks[0].module
    # A sharded model is read a weight at a time. Any other is loaded whole, in float32.
    sizes = [4 * weight.numel() for weight in actor.parameters()]
    taught = teacher.network.parameters() if isinstance(teacher, LocalTeacher) else ()
    teacher_sizes = [4 * weight.numel() for weight in taught]
    layout = workload.config.parallel
    copies = 2 if FROZEN in phases["update"] or layout.offload else 1
    whole = max(copies * sum(sizes), sum(teacher_sizes))
    return Footprint(
        phases=phases,
        exchanged=_exchanged(ledger, workload, runner.scales, phases["update"].get(BUCKETS, 0)),
        offloaded=ledger.host_peak,
        loading=max(sizes + teacher_sizes) if layout.mode == "fsdp2" else whole,
        checkpoint=sum(tensor.numel() * tensor.element_size() for tensor in saved),
        checkpoint_share=sum(local_shard(tensor).nbytes for tensor in saved),
        microbatch_tokens=runner.collator.token_budget or longest,
        rows_in_flight=getattr(sampler, "max_rows", None),
        recomputes=is_checkpointed(actor.model),
    )


class _FirstMicrobatches(MicrobatchRunner[Episode]):
    """Runs each phase's first microbatch. In the update, a full one then adds to it.

    Attributes:
        scales: For each phase, how many times its passes go into those of a whole step.
    """

    def __init__(self, trial: TrialPasses, workload: Workload, ledger: Ledger) -> None:
        super().__init__(**vars(trial.runner))
        self.evens_out = False  # With other lengths, a microbatch may still be full.
        self.scales: dict[str, float] = {}
        self._trial = trial
        self._workload = workload
        self._ledger = ledger

    def microbatches(
        self, samples: Sequence[Episode], rows: list[int] | None = None, interruptible: bool = True
    ) -> Iterator[LocalMicrobatch]:
        workload, phase = self._workload, self._ledger.phase
        rows = list(range(len(samples))) if rows is None else rows
        num_parts = len(self.collator.split(samples, rows))
        passes = num_parts / len(rows) * workload.rank_responses
        self.scales[phase] = math.ceil(passes)
        if phase == "update":
            self.scales[phase] = workload.num_updates * math.ceil(passes / workload.num_minibatches)

        yield next(super().microbatches(samples, rows, interruptible))
        self.name_gradients()
        if phase == "update" and num_parts > 1:
            # The longest sequences may leave a part of the budget unused, which shorter ones fill.
            share = math.ceil(workload.sequence_tokens / workload.config.parallel.context)
            self._trial.run(max(self.collator.token_budget, share))
            self.scales[phase] /= 2

    def score(
        self, network: Forward, samples: Sequence[Episode], *args: Any, **options: Any
    ) -> TokenScores:
        scores = super().score(network, samples, *args, **options)
        if scores.states:  # The ridge critic wants those of the rows that were not run too.
            _, first = scores.states[0]
            shape = (sum(sample.length for sample in samples), first.shape[1])
            scores.states[:] = [(list(range(len(samples))), first.new_ones(shape))]
        return scores

    def name_gradients(self) -> None:
        """Count the gradients that are live under their own part."""
        for network in self._trial.networks:
            weights = trained_parameters(network.module).values()
            self._ledger.name([w.grad for w in weights if w.grad is not None], GRADIENTS)


def _phases(ledger: Ledger, staleness: int) -> dict[str, dict[str, int]]:
    phases = ledger.parts_by_phase()
    phases.pop("sizing", None)  # its trials may overshoot, into the optimiser's room
    phases.pop("publish", None)
    phases["update"] = phases.pop("update")
    if staleness:
        # The sampler works beside every other phase, while newer weights wait for it.
        sampling = Counter(phases.pop("sample"))
        resident = {part: sampling[part] for part in (TRAINED, FROZEN, OPTIMIZER, BUCKETS)}
        beside = sampling - Counter(resident)
        beside[SAMPLER_WEIGHTS] *= staleness
        for phase in phases.keys() - {"load"}:
            phases[phase] = dict(Counter(phases[phase]) + beside)
    return phases


def _exchanged(
    ledger: Ledger, workload: Workload, scales: dict[str, float], bucket_bytes: int
) -> dict[str, int]:
    batch_rows = max(workload.config.update.token_budget // workload.sequence_tokens, 1)
    scales = scales | {"reward": math.ceil(workload.rank_responses / batch_rows)}
    exchanged = {phase: size * scales.get(phase, 1) for phase, size in ledger.exchanged.items()}
    # DDP reduces and then gathers its buckets, once for each update.
    exchanged["update"] = exchanged.get("update", 0) + 2 * bucket_bytes * workload.num_updates
    share_of_others = 1 - 1 / workload.num_ranks
    return {phase: round(size * share_of_others) for phase, size in exchanged.items()}
