"""Build a run as `rlhf.train` does, on a fake device and fake ranks, and take one step of it."""

import math
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast
from unittest.mock import patch

import torch

from rlhf.config.keys import with_changes
from rlhf.core.loop import TrainingLoop
from rlhf.core.sizing import TrialPasses
from rlhf.distributed.tensors import local_shard
from rlhf.models.actor_critic import trained_parameters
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
from rlhf.planning.ranks import fake_ranks
from rlhf.planning.stand_ins import NoServers, stand_ins
from rlhf.planning.workload import LongestResponses, Workload
from rlhf.run.plan import build, prepare
from rlhf.run.settle import settle_training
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
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        stack.enter_context(stand_ins(config, folder, ledger))
        world = stack.enter_context(fake_ranks(workload.num_ranks, device))
        stack.enter_context(fake_device(device, ledger, capacity))
        config = workload.stand_in_config(folder)
        if config.hardware == "cpu":  # the host is the device, so offloading saves nothing
            config = with_changes(config, {"parallel.offload": False})
        samplers: dict[str, Any] = {}
        if config.vllm.urls:
            samplers["open_sampler"] = lambda stop: (None, NoServers())
        loop = stack.enter_context(
            build(prepare(settle_training(config, world), world), **samplers)
        )
        return _Rehearsal(loop, workload, ledger).run()


class _Rehearsal:
    """Takes a step that is cut down to the passes that decide its memory."""

    def __init__(self, loop: TrainingLoop, workload: Workload, ledger: Ledger) -> None:
        self._loop = loop
        self._workload = workload
        self._ledger = ledger
        self._step = cast(Any, loop)
        self._sampler = None
        self._teacher_in_loss = None
        # For each phase, how many times its passes go into those of a whole step.
        self._scales: dict[str, float] = {}
        if workload.config.stage == "rl":
            updater = self._step.updater
            updater.options = replace(updater.options, epochs=1, minibatches=1, target_kl=None)
            updater.skips_idle_rows = False  # in the worst case, every row has an advantage
            policy = updater.policy
            self._runner = policy.runner
            self._trainables = [network for network in (policy.actor, policy.critic) if network]
            self._entropy = updater.objective.entropy
            self._teacher_in_loss = policy.teacher_in_loss
        else:
            learner = self._step.learner
            self._runner = learner.runner
            self._trainables = [learner.model]
            self._entropy = Entropy.SKIP
        self._networks: list[Any] = [network.module for network in self._trainables]
        self._weights = [w for net in self._networks for w in trained_parameters(net).values()]

    def run(self) -> Footprint:
        ledger = self._ledger
        optimizer = self._loop.optimizer
        for network in self._networks:
            ledger.name([*network.parameters(), *network.buffers()], TRAINED)
        ledger.name_the_rest(FROZEN)

        # From the second step on, the optimiser's state is there throughout.
        ledger.phase = "update"
        for weight in self._weights:
            weight.grad = torch.zeros_like(weight)
        self._name_gradients()
        optimizer.step()
        ledger.name_the_rest(OPTIMIZER)
        ledger.exchanged.clear()

        if self._workload.config.stage == "rl":
            self._replace_sampler()
        microbatches = self._first_microbatches(self._runner.microbatches)
        with patch.object(self._runner, "microbatches", microbatches):
            self._loop.take_step(2)
        saved = [tensor for _, tensor in optimizer.tensors()]
        phases = self._phases()
        return Footprint(
            phases=phases,
            exchanged=self._exchanged(phases),
            offloaded=ledger.host_peak,
            loading=self._loading_bytes(phases["update"]),
            checkpoint=sum(tensor.numel() * tensor.element_size() for tensor in saved),
            checkpoint_share=sum(local_shard(tensor).nbytes for tensor in saved),
            microbatch_tokens=self._runner.collator.token_budget or self._workload.sequence_tokens,
            rows_in_flight=getattr(self._sampler, "max_rows", None),
            recomputes=is_checkpointed(self._networks[0].model),
        )

    def _loading_bytes(self, parts: dict[str, int]) -> int:
        """A sharded model is read a weight at a time. Any other is loaded whole, in float32."""
        config = self._workload.config
        sizes = [4 * weight.numel() for weight in self._networks[0].parameters()]
        teacher_sizes = [4 * weight.numel() for weight in self._teacher_weights()]
        if config.parallel.mode == "fsdp2":
            return max(sizes + teacher_sizes)
        has_frozen_copy = FROZEN in parts or config.parallel.offload
        return max(2 * sum(sizes) if has_frozen_copy else sum(sizes), sum(teacher_sizes))

    def _teacher_weights(self) -> list[torch.nn.Parameter]:
        if self._workload.config.stage != "rl":
            return []
        scorer = self._step.policy.teacher
        teacher = scorer and scorer.teacher
        return list(teacher.network.parameters()) if isinstance(teacher, LocalTeacher) else []

    def _replace_sampler(self) -> None:
        generator = self._step.generator
        self._sampler = generator.sampler
        generator.sampler = LongestResponses(self._sampler, self._workload)
        generator.policy.version = 1
        generator.publish()

    def _first_microbatches(self, microbatches: Any) -> Any:
        """Keep each phase's first microbatch. In the update, a full one then adds to it."""

        def shortened(samples: Sequence[Any], rows: Any = None, *args: Any) -> Iterator[Any]:
            phase = self._ledger.phase
            all_rows = list(range(len(samples))) if rows is None else rows
            num_parts = len(self._runner.collator.split(samples, all_rows))
            self._scales[phase] = self._passes(phase, num_parts / len(all_rows))
            yield next(microbatches(samples, rows, *args))
            self._name_gradients()
            if phase == "update" and num_parts > 1:
                self._run_full_microbatch()
                self._scales[phase] /= 2

        return shortened

    def _run_full_microbatch(self) -> None:
        """The longest sequences may leave a part of the budget unused, which shorter ones fill."""
        longest = self._workload.sequence_tokens
        share = math.ceil(longest / self._workload.config.parallel.context)
        trial = TrialPasses(
            self._trainables, self._runner, self._entropy, longest, self._teacher_in_loss
        )
        trial.run(max(self._runner.collator.token_budget, share))

    def _passes(self, phase: str, passes_per_response: float) -> int:
        """Return the microbatches that a rank runs in this phase of a whole step."""
        workload = self._workload
        passes = passes_per_response * workload.rank_responses
        if phase != "update" or workload.config.stage != "rl":
            return math.ceil(passes)
        update = workload.config.update
        return update.epochs * update.minibatches * math.ceil(passes / update.minibatches)

    def _name_gradients(self) -> None:
        self._ledger.name([w.grad for w in self._weights if w.grad is not None], GRADIENTS)

    def _phases(self) -> dict[str, dict[str, int]]:
        phases = self._ledger.parts_by_phase()
        phases.pop("sizing", None)  # its trials may overshoot, into the optimiser's room
        phases.pop("publish", None)
        phases["update"] = phases.pop("update")
        staleness = self._workload.config.rollout.max_staleness
        if staleness and self._sampler is not None:
            # The sampler works beside every other phase, while newer weights wait for it.
            sampling = Counter(phases.pop("sample"))
            resident = {part: sampling[part] for part in (TRAINED, FROZEN, OPTIMIZER, BUCKETS)}
            beside = sampling - Counter(resident)
            beside[SAMPLER_WEIGHTS] *= staleness
            for phase in phases.keys() - {"load"}:
                phases[phase] = dict(Counter(phases[phase]) + beside)
        return phases

    def _exchanged(self, phases: dict[str, dict[str, int]]) -> dict[str, int]:
        workload = self._workload
        batch_rows = max(workload.config.update.token_budget // workload.sequence_tokens, 1)
        scales = self._scales | {"reward": math.ceil(workload.rank_responses / batch_rows)}
        exchanged = {
            phase: size * scales.get(phase, 1) for phase, size in self._ledger.exchanged.items()
        }
        # DDP reduces and then gathers its buckets, once for each update.
        epochs = workload.config.update.epochs if workload.config.stage == "rl" else 1
        reduced = 2 * phases["update"].get(BUCKETS, 0) * epochs * workload.num_minibatches
        exchanged["update"] = exchanged.get("update", 0) + reduced
        share_of_others = 1 - 1 / workload.num_ranks
        return {phase: round(size * share_of_others) for phase, size in exchanged.items()}
