"""The device and the other ranks. No other module knows Accelerate or `torch.distributed`."""

import json
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs
from accelerate.state import AcceleratorState
from accelerate.utils import patch_environment
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from rlhf.config.schema import Config
from rlhf.errors import Interrupted, RunError, UserError, first_line

T = TypeVar("T")


class World:
    """Methods that say "collective" must be called by every rank, in the same order."""

    def __init__(self, config: Config) -> None:
        on_cpu = config.hardware != "gpu"
        if not on_cpu and not torch.cuda.is_available():
            raise UserError(
                "hardware=gpu, but torch sees no CUDA device. Use hardware=cpu, or a CUDA build of torch."
            )
        timeout = timedelta(seconds=config.parallel.timeout_seconds)
        handlers = [
            InitProcessGroupKwargs(backend=None, timeout=timeout),
            # Critic warm-up leaves parameters unused. This also fixes the buckets, which keeps a resume bit-identical.
            DistributedDataParallelKwargs(find_unused_parameters=True, broadcast_buffers=False),
        ]
        if (
            not dist.is_initialized()
        ):  # an earlier run in this process may have chosen another device
            AcceleratorState._reset_state(reset_partial_state=True)
        # Accelerate shards one model only, and none on a CPU, so `fully_shard` is called directly.
        with patch_environment(ACCELERATE_USE_FSDP="false"):
            self._accelerator = Accelerator(
                cpu=on_cpu, mixed_precision="no", kwargs_handlers=handlers
            )
        self.rank: int = self._accelerator.process_index
        self.size: int = self._accelerator.num_processes
        self.device: torch.device = torch.device("cpu") if on_cpu else self._accelerator.device
        if not on_cpu and self.device.type != "cuda":
            raise UserError(
                "The launcher asks for the CPU, but hardware=gpu was chosen. Set hardware=cpu."
            )
        self.sharded = config.parallel.mode == "fsdp2"
        self.offload = config.parallel.offload
        has_bf16 = not on_cpu and torch.cuda.is_bf16_supported(including_emulation=False)
        self.bf16 = config.model.precision == "bf16" or (
            config.model.precision == "auto" and has_bf16
        )
        self.stop_signal = 0  # set by a signal handler, on this rank only
        if self.sharded and not dist.is_initialized():
            dist.init_process_group(
                "gloo" if on_cpu else "nccl", store=dist.HashStore(), rank=0, world_size=1
            )
        # Host data travels on a group of its own, so that agreeing on a flag never waits for the GPU.
        self._timeout, self._groups, self._of_thread = timeout, list[Any](), threading.local()
        self._add_group()

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.bf16)

    def close(self) -> None:
        """A rank that exits with its groups open may abort instead."""
        if self.size > 1:
            self._groups.clear()
            dist.destroy_process_group()

    def open_side_channel(self) -> Callable[[], None]:
        """Collective. A thread that calls the result has a group of its own, and may use the host's collectives."""
        index = self._add_group()

        def enter() -> None:
            self._of_thread.group = index
            if self.device.type == "cuda" and self.device.index is not None:
                torch.cuda.set_device(self.device)

        return enter

    def _add_group(self) -> int:
        self._groups.append(
            dist.new_group(backend="gloo", timeout=self._timeout) if self.size > 1 else None
        )
        return len(self._groups) - 1

    @property
    def _host(self) -> Any:
        return self._groups[getattr(self._of_thread, "group", 0)]

    def sum(self, values: Tensor) -> Tensor:
        """Collective: the sum over all ranks, on the host."""
        values = values.to("cpu", copy=True)
        if self.size > 1:
            dist.all_reduce(values, group=self._host)
        return values

    def gather(self, value: T) -> list[T]:
        """Collective: every rank's JSON-like value, by rank."""
        if self.size == 1:
            return [value]
        payload = torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)
        sizes = self.sum(torch.eye(self.size, dtype=torch.long)[self.rank] * len(payload)).tolist()
        received = [torch.empty(max(sizes), dtype=torch.uint8) for _ in sizes]
        dist.all_gather(
            received, nn.functional.pad(payload, (0, max(sizes) - len(payload))), group=self._host
        )
        return [
            json.loads(part[:size].numpy().tobytes())
            for part, size in zip(received, sizes, strict=True)
        ]

    def broadcast(self, values: Tensor) -> Tensor:
        """Collective: overwrite a host tensor with rank 0's."""
        if self.size > 1:
            dist.broadcast(values, 0, group=self._host)
        return values

    @contextmanager
    def propagate_errors(self) -> Iterator[None]:
        """Collective, around work that is not: a `RunError` on any rank is raised on all, so none is left waiting."""
        try:
            yield
        except RunError as error:
            self.gather([str(error), error.exit_status])
            raise
        for failure in self.gather(None):
            if failure is not None:
                shared = RunError(failure[0])
                shared.exit_status = failure[1]
                raise shared

    def on_main(self, work: Callable[[], T]) -> T:
        """Collective: run `work` on rank 0, and give every rank its JSON-like result or its `RunError`."""
        result: Any = None
        with self.propagate_errors():
            if self.is_main:
                result = work()
        return self.gather(result)[0]

    def stop_if_signalled(self) -> None:
        """Collective."""
        if signal_number := max(self.gather(self.stop_signal)):
            raise Interrupted(signal_number)

    def explain_lost_rank(self, error: RuntimeError) -> RunError | None:
        """The message for a collective that failed, or None if `error` is something else."""
        if self.size == 1 or not (
            isinstance(error, dist.DistError) or "gloo" in str(error).lower()
        ):
            return None
        return RunError(
            f"Rank {self.rank} lost contact with another rank, which died or took longer than "
            f"parallel.timeout_seconds. Repeat the command to resume from the last checkpoint. ({first_line(error)})"
        )

    def place_trained(self, model: nn.Module, layers: list[nn.Module]) -> nn.Module:
        """Collective: the module to call. Its gradients are averaged over the ranks."""
        if self.sharded:
            return self._shard(model, layers, OffloadPolicy())
        with warnings.catch_warnings():
            warnings.filterwarnings(
                "ignore", "`broadcast_buffers`"
            )  # Accelerate does not offer its successor
            return self._accelerator.prepare_model(model.to(self.device), device_placement=False)

    def place_frozen(self, model: nn.Module, layers: list[nn.Module]) -> None:
        """Collective."""
        if self.sharded:
            pinned = self.device.type == "cuda"
            self._shard(
                model,
                layers,
                CPUOffloadPolicy(pin_memory=pinned) if self.offload else OffloadPolicy(),
            )
        elif not self.offload:
            model.to(self.device)

    @contextmanager
    def resident(self, frozen: nn.Module) -> Iterator[None]:
        """Have an offloaded model on the device. A sharded one fetches each layer as it goes."""
        moves = self.offload and not self.sharded
        if moves:
            frozen.to(self.device)
        yield
        if moves:
            frozen.to("cpu")

    def accumulating(self, model: nn.Module, is_last: bool) -> AbstractContextManager[Any]:
        """DDP exchanges gradients in the last microbatch only. FSDP does in each, so that they stay sharded."""
        return nullcontext() if is_last or self.sharded else self._accelerator.no_sync(model)

    def _shard(
        self, model: nn.Module, layers: list[nn.Module], offload: OffloadPolicy
    ) -> nn.Module:
        mesh = init_device_mesh(self.device.type, (self.size,))
        for module in (*layers, model):
            fully_shard(module, mesh=mesh, reshard_after_forward=True, offload_policy=offload)
        return model


@torch.no_grad()
def full_tensor(tensor: Tensor) -> Tensor:
    """Collective when sharded: all of a parameter, gradient or optimiser state."""
    return tensor.full_tensor().detach() if isinstance(tensor, DTensor) else tensor.detach()


def local_shard(tensor: Tensor) -> Tensor:
    """The part of a tensor that this rank holds."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def placed_like(full: Tensor, like: Tensor) -> Tensor:
    """`full`, which every rank has, on the device of `like` and sharded as it is."""
    if isinstance(like, DTensor):
        return distribute_tensor(full, like.device_mesh, like.placements, src_data_rank=None)
    return full.to(like.device)


def total_norm(gradients: Iterable[Tensor]) -> Tensor:
    """Collective when sharded."""
    return full_tensor(torch.nn.utils.get_total_norm(gradients))
