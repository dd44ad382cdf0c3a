"""Put models on the ranks: replicated with DDP, or sharded with FSDP2."""

import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FSDPModule,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
)
from torch.nn.parallel import DistributedDataParallel

from rlhf.config.schema import ParallelConfig
from rlhf.distributed.tensors import read_deferred
from rlhf.distributed.world import World
from rlhf.errors import UserError


class Parallelizer:
    """Applies the config's `parallel` section to models. Every rank must call each method.

    Placing a model also reads this rank's part of any weights that were deferred.

    Attributes:
        is_sharded: Whether each rank holds only a part of each model. A sharded model then runs
            only if every rank runs it.
        keeps_frozen_on_device: Whether a frozen model is whole on the device between its passes.
    """

    def __init__(self, world: World, config: ParallelConfig, matmul_dtype: torch.dtype) -> None:
        self.is_sharded = config.mode == "fsdp2"
        self.keeps_frozen_on_device = not (self.is_sharded or config.offload)
        self._shard_ranks = config.shard_ranks or world.size
        self._matmul_dtype = matmul_dtype
        self._offloads = config.offload
        self._world = world
        self._device = world.device

    def place_trained(self, model: nn.Module, layers: list[nn.Module]) -> nn.Module:
        """Place a model that learns, and return the module to call when gradients are wanted.

        Its gradients are averaged over the ranks. `layers` are the units of sharding.
        """
        if self.is_sharded:
            self._shard(model, layers, OffloadPolicy())
        read_deferred(model, self._device)
        if self.is_sharded:
            return model
        model.to(self._device)
        if self._world.size == 1:
            return model
        with warnings.catch_warnings():
            # Older releases of torch lack this option's successor.
            warnings.filterwarnings("ignore", "`broadcast_buffers`")
            # Critic warm-up leaves parameters unused. Allowing for that also fixes the buckets,
            # which keeps a resume bit-identical.
            return DistributedDataParallel(
                model, find_unused_parameters=True, broadcast_buffers=False
            )

    def place_frozen(self, model: nn.Module, layers: list[nn.Module]) -> None:
        """Place a model that only scores. Run it inside `on_device`."""
        if self.is_sharded and self._offloads:
            self._shard(model, layers, CPUOffloadPolicy(pin_memory=self._device.type == "cuda"))
        elif self.is_sharded:
            self._shard(model, layers, OffloadPolicy())
        read_deferred(model, torch.device("cpu") if self._offloads else self._device)
        if self.keeps_frozen_on_device:
            model.to(self._device)

    @contextmanager
    def on_device(self, frozen: nn.Module) -> Iterator[None]:
        """Have an offloaded model on the device. A sharded one fetches each layer as it goes."""
        must_move = self._offloads and not self.is_sharded
        if must_move:
            frozen.to(self._device)
        yield
        if must_move:
            frozen.to("cpu")

    def passes_needed(self, local_passes: int) -> int:
        """Return how often this rank must run a frozen model for which it has `local_passes`."""
        if self.is_sharded:
            return max(self._world.gather(local_passes))
        return local_passes

    def _shard(self, model: nn.Module, layers: list[nn.Module], offload: OffloadPolicy) -> None:
        """Shard each layer's matrices as a unit, and all that is left as one more."""
        shard = partial(
            fully_shard, mesh=self._mesh, reshard_after_forward=True, offload_policy=offload
        )
        if self._matmul_dtype == torch.float32:
            for module in (*layers, model):
                shard(module)
            return

        # The matrices travel in the dtype of their products, and their gradients add up in float32.
        policy = MixedPrecisionPolicy(self._matmul_dtype, torch.float32, cast_forward_inputs=False)
        vectors = [weight for layer in layers for weight in layer.parameters() if weight.ndim < 2]
        for layer in layers:
            shard(layer, mp_policy=policy, ignored_params=set(vectors))
        # A unit has one dtype. So that norms and biases stay in float32, as they do without
        # sharding, the outermost unit adopts them, beside the embeddings and the heads.
        model.adopted_vectors = nn.ParameterList(vectors)
        shard(model)
        del model.adopted_vectors

    @cached_property
    def _mesh(self) -> DeviceMesh:
        ensure_process_group(self._device)
        num_replicas = self._world.size // self._shard_ranks
        if num_replicas == 1:
            return init_device_mesh(self._device.type, (self._shard_ranks,))
        return init_device_mesh(
            self._device.type,
            (num_replicas, self._shard_ranks),
            mesh_dim_names=("replicate", "shard"),
        )


def ensure_process_group(device: torch.device) -> None:
    """Give a single process a group of one, which FSDP2 and vLLM need."""
    if not dist.is_initialized():
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)


def check_shard_ranks(config: ParallelConfig, num_ranks: int) -> None:
    """Refuse a `parallel.shard_ranks` that cannot be followed."""
    if config.shard_ranks is None:
        return
    if config.mode != "fsdp2":
        raise UserError(
            "parallel.shard_ranks needs parallel.mode=fsdp2. Set that, or leave it out."
        )
    if num_ranks % config.shard_ranks:
        raise UserError(
            f"parallel.shard_ranks={config.shard_ranks} must divide the number of ranks, which is "
            f"{num_ranks}. Set it to the number of ranks on a node, or leave it out."
        )


def accumulating(model: nn.Module, is_last: bool) -> AbstractContextManager[Any]:
    """Surround one microbatch's forward and backward pass through a placed model.

    DDP then exchanges gradients in the last microbatch only. FSDP2 does so in each, so that the
    gradients stay sharded, but the replicas of hybrid sharding wait for the last.
    """
    if isinstance(model, FSDPModule):
        model.set_requires_all_reduce(is_last)
    if isinstance(model, DistributedDataParallel) and not is_last:
        return model.no_sync()
    return nullcontext()
