"""Put models on the ranks: replicated with DDP, or sharded with FSDP2."""

import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

from rlhf.config.schema import ParallelConfig
from rlhf.distributed.world import World


class Parallelizer:
    """Applies the config's `parallel` section to models. Every rank must call each method.

    Attributes:
        is_sharded: Whether each rank holds only a part of each model. A sharded model then runs
            only if every rank runs it.
    """

    def __init__(self, world: World, config: ParallelConfig) -> None:
        self.is_sharded = config.mode == "fsdp2"
        self._offloads = config.offload
        self._world = world
        self._device = world.device

    def place_trained(self, model: nn.Module, layers: list[nn.Module]) -> nn.Module:
        """Place a model that learns, and return the module to call when gradients are wanted.

        Its gradients are averaged over the ranks. `layers` are the units of sharding.
        """
        if self.is_sharded:
            self._shard(model, layers, OffloadPolicy())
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
        elif not self._offloads:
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
        if not dist.is_initialized():  # FSDP2 needs a group even in a single process
            backend = "nccl" if self._device.type == "cuda" else "gloo"
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        mesh = init_device_mesh(self._device.type, (self._world.size,))
        for module in (*layers, model):
            fully_shard(module, mesh=mesh, reshard_after_forward=True, offload_policy=offload)


def accumulating(model: nn.Module, is_last: bool) -> AbstractContextManager[Any]:
    """Surround one microbatch's forward and backward pass through a placed model.

    DDP then exchanges gradients in the last microbatch only. FSDP2 does so in each, so that the
    gradients stay sharded.
    """
    if isinstance(model, DistributedDataParallel) and not is_last:
        return model.no_sync()
    return nullcontext()
