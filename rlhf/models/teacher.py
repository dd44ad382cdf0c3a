"""A teacher that runs on the ranks."""

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import register_fsdp_forward_method
from transformers import PreTrainedModel

from rlhf.distributed.parallelize import Parallelizer
from rlhf.distributed.tensors import read_deferred
from rlhf.models.actor_critic import PolicyNetwork
from rlhf.models.head import TeacherTargets, banned_tokens, output_logits
from rlhf.models.layouts.microbatch import Microbatch, ModelOutputs
from rlhf.models.loading.sharded import apply_precision
from rlhf.models.precision import Precision
from rlhf.models.structure import transformer_layers


@dataclass(frozen=True)
class Ends:
    """The tokens that end a response, for a policy and a teacher that declare different ones.

    A teacher finds any end but its own unlikely, and would teach the policy not to stop. So the two
    are compared on whether they stop, and not on the token that they stop with.

    Attributes:
        stops: The ids at which the policy's response ends.
        either: Those, and the teacher's own.
    """

    stops: tuple[int, ...]
    either: tuple[int, ...]

    @classmethod
    def between(
        cls, policy_eos: frozenset[int], stop_ids: frozenset[int], teacher_eos: frozenset[int]
    ) -> "Ends | None":
        """Return None if both declare the same. `stop_ids` adds the chat template's ends."""
        if policy_eos == teacher_eos or len(stop_ids | teacher_eos) == 1:
            return None
        return cls(tuple(sorted(stop_ids)), tuple(sorted(stop_ids | teacher_eos)))


class LocalTeacher:
    """A frozen language model, placed on the ranks. Every rank must make one and call its methods.

    Args:
        network: The model, which is not placed yet.
        fingerprint: Tells its checkpoint from any other.
        beta: The divergence that `targets` is for, or None if that will not be called.
        parallel: Shards or offloads the model.
        precision: Says how it computes.
        num_ids: The size of the policy's vocabulary, if the teacher's goes on beyond it.
        ends: The tokens that end a response, if the two differ in those.

    Attributes:
        network: The model, placed.
        capabilities: The fast paths that the model can take.
        num_ids: An id from here on is padding to the policy, or unknown to the teacher.
    """

    def __init__(
        self,
        network: PolicyNetwork,
        fingerprint: str,
        beta: float | None,
        parallel: Parallelizer,
        precision: Precision,
        num_ids: int | None = None,
        ends: Ends | None = None,
    ) -> None:
        self.ends = ends
        self.fingerprint = fingerprint
        self.capabilities = network.capabilities
        self.network = network.requires_grad_(False)
        self._beta = beta
        self._parallel = parallel
        self._precision = precision
        model = network.model
        self._head_size = model.get_output_embeddings().weight.shape[0]
        self.num_ids = min(num_ids or self._head_size, self._head_size)
        self._end_ids = None
        if ends is not None:
            stops = torch.tensor(ends.stops, device=precision.device)
            self._end_ids = stops, torch.tensor(ends.either, device=precision.device)
        apply_precision(model, precision)

        # Without a chunked head, what the network gives is its logits already.
        self._head: Callable[[Tensor], Tensor] = torch.clone
        if beta is not None and self.capabilities.chunked_head:
            head = _Head(model, precision.device)
            if not parallel.keeps_frozen_on_device:
                # The policy's backward pass needs it, when the teacher is in shards or on the host.
                head = copy.deepcopy(head)
                read_deferred(head, precision.device)
                head.to(precision.device)
            self._head = partial(output_logits, head)
        parallel.place_frozen(network, transformer_layers(model))
        register_fsdp_forward_method(network, "head_inputs")

    def on_device(self) -> AbstractContextManager[None]:
        """Return the context in which to call `score`."""
        return self._parallel.on_device(self.network)

    def score(self, batch: Microbatch) -> ModelOutputs:
        """Return the log-probability of each action. That of an unknown id means nothing."""
        return ModelOutputs(self.network(self._with_known_ids(batch)).logprobs)

    @torch.no_grad()
    def targets(self, batch: Microbatch) -> TeacherTargets:
        """Return what the policy is compared with over the whole vocabulary."""
        assert self._beta is not None
        with self.on_device(), self._precision.autocast():
            states = self.network.head_inputs(self._with_known_ids(batch))
        return TeacherTargets(states, self._head, self._beta, self.num_ids, self._end_ids)

    def _with_known_ids(self, batch: Microbatch) -> Microbatch:
        """Put the teacher's last id in the place of those beyond it."""
        last_id = self._head_size - 1
        known = copy.copy(batch)
        known.inputs = replace(batch.inputs, input_ids=batch.inputs.input_ids.clamp(max=last_id))
        known.targets = batch.targets.clamp(max=last_id)
        if batch.kept_sets is not None:
            known.kept_sets = batch.kept_sets.masked_fill(batch.kept_sets > last_id, -1)
        return known


class _Head(nn.Module):
    """All that `output_logits` reads of a model."""

    def __init__(self, model: PreTrainedModel, device: torch.device) -> None:
        super().__init__()
        self.config = model.config
        self.layer = model.get_output_embeddings()
        banned = banned_tokens(model)
        self.banned_tokens = None if banned is None else banned.to(device)

    def get_output_embeddings(self) -> nn.Module:
        return self.layer
