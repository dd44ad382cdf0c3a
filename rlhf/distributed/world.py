"""This process's device, and the collectives through which it talks to the other ranks."""

import atexit
import json
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import torch.nn.functional as F
from accelerate import Accelerator, InitProcessGroupKwargs
from accelerate.state import AcceleratorState
from accelerate.utils import patch_environment
from torch import Tensor

from rlhf.distributed.launch import check_launcher, choose_gloo_interface
from rlhf.errors import Interrupted, RunError, UserError, first_line
from rlhf.utils import wire
from rlhf.utils.devices import check_card_computes, has_usable_card, require_card
from rlhf.utils.progress import Progress
from rlhf.utils.threads import remember_card, use_ranks_card

T = TypeVar("T")


class World:
    """The ranks of a run, as seen from one of them. A single process is a world of size 1.

    The methods that exchange data are collectives: every rank must call them, in the same order.
    They work on the host, on a group of their own, so agreeing on a flag never waits for the GPU.

    Args:
        hardware: `cpu`, `gpu`, or `auto` for a GPU if the machine has one.
        timeout_seconds: How long a rank waits for the others.

    Attributes:
        rank: This process's index, counted from 0.
        size: The number of ranks.
        device: Where this rank's models run.
        stop_signal: The number of a signal that asked this rank to stop, or 0.
        progress: The clocks of a step's phases, and the status line.

    Example:
        ```python
        world = rlhf.World()  # one process, or torchrun's ranks
        if world.is_main:
            print(world.size, world.device)
        world.close()
        ```
    """

    def __init__(self, hardware: str = "auto", timeout_seconds: float = 3600) -> None:
        if hardware not in ("auto", "cpu", "gpu"):
            raise UserError(f"hardware={hardware} is not one of: auto, cpu, gpu.")
        check_launcher()
        on_gpu = has_usable_card() if hardware == "auto" else hardware == "gpu"
        if on_gpu:
            require_card()
        self._timeout = timedelta(seconds=timeout_seconds)
        accelerator = _join_launch(on_gpu, self._timeout)
        self.rank: int = accelerator.process_index
        self.size: int = accelerator.num_processes
        self.device: torch.device = accelerator.device if on_gpu else torch.device("cpu")
        if on_gpu and self.device.type != "cuda":
            raise UserError(
                "The launcher asks for the CPU, but hardware=gpu was chosen. Set hardware=cpu."
            )
        if on_gpu:
            check_card_computes(self.device)
            remember_card(self.device.index)
            # cuDNN plans each new shape of attention for about half a second, and we have many.
            torch.backends.cuda.enable_cudnn_sdp(False)
        self.stop_signal = 0
        self.progress = Progress()
        self._host_groups: list[Any] = []
        self._thread_state = threading.local()
        self._add_host_group()

    @property
    def is_main(self) -> bool:
        """Whether this is rank 0, which writes the run's files and talks to the user."""
        return self.rank == 0

    def phase(self, name: str) -> AbstractContextManager[None]:
        """Time a block of work, as the metric `perf/NAME_seconds`."""
        return self.progress.phase(name)

    def close(self) -> None:
        """Leave this run's groups now, and the launcher's when the process exits.

        A rank that exits with a group open may abort. But if the launcher's group were made again
        for a later run, its ranks would read each other's old addresses from the launcher's store.
        """
        if self.size > 1:
            while self._host_groups:
                dist.destroy_process_group(self._host_groups.pop())
            atexit.register(_leave_launch)

    def open_side_channel(self) -> Callable[[], None]:
        """Make a group for a background thread, so that its collectives do not mix with ours.

        Every rank must call this. The thread then calls the result once, before its first
        collective.
        """
        index = self._add_host_group()

        def enter() -> None:
            self._thread_state.group_index = index
            use_ranks_card()

        return enter

    def sum(self, values: Tensor) -> Tensor:
        """Return the sum of a tensor over all ranks, on the host."""
        values = values.to("cpu", copy=True)
        if self.size > 1:
            dist.all_reduce(values, group=self._host_group)
        return values

    def gather(self, value: T) -> list[T]:
        """Return every rank's small value, by rank. They travel as JSON: tuples become lists."""
        if self.size == 1:
            return [value]
        payload = wire.as_tensor(json.dumps(value).encode())
        local_sizes = torch.zeros(self.size, dtype=torch.long)
        local_sizes[self.rank] = len(payload)
        sizes = self.sum(local_sizes).tolist()

        padded = F.pad(payload, (0, max(sizes) - len(payload)))
        received = [torch.empty_like(padded) for _ in sizes]
        dist.all_gather(received, padded, group=self._host_group)
        return [
            json.loads(wire.as_bytes(part[:size]))
            for part, size in zip(received, sizes, strict=True)
        ]

    def exchange(self, outgoing: Mapping[int, T]) -> list[T]:
        """Send each record to the rank that is its key, and return those that came, by sender.

        Only its receiver sees a record. `rlhf.utils.wire` says what one may hold.
        """
        if self.size == 1:
            return list(outgoing.values())
        messages = [b""] * self.size
        for rank, record in outgoing.items():
            if rank != self.rank:
                messages[rank] = wire.encode(record)
        sent_sizes = torch.tensor([len(message) for message in messages])
        sizes = torch.zeros_like(sent_sizes)
        dist.all_to_all_single(sizes, sent_sizes, group=self._host_group)

        sent = wire.as_tensor(b"".join(messages))
        received = sent.new_empty(int(sizes.sum()))
        dist.all_to_all_single(
            received, sent, sizes.tolist(), sent_sizes.tolist(), group=self._host_group
        )
        records = []
        for rank, message in enumerate(received.split(sizes.tolist())):
            if len(message):
                records.append(wire.decode(wire.as_bytes(message)))
            elif rank == self.rank and rank in outgoing:
                records.append(outgoing[rank])
        return records

    def gather_on_main(self, items: list[T]) -> list[T]:
        """Return all ranks' items on rank 0, in the order of the ranks, and none on the others."""
        return [item for part in self.exchange({0: items}) for item in part]

    def gather_interleaved(self, local_items: list[T]) -> list[T]:
        """Put a list together again, of which each rank holds `items[rank::size]`."""
        by_rank = self.gather(local_items)
        count = sum(map(len, by_rank))
        return [by_rank[index % self.size][index // self.size] for index in range(count)]

    def broadcast(self, values: Tensor) -> Tensor:
        """Overwrite a host tensor with that of rank 0, and return it."""
        if self.size > 1:
            dist.broadcast(values, 0, group=self._host_group)
        return values

    @contextmanager
    def propagate_errors(self) -> Iterator[None]:
        """Raise on all ranks a `RunError` that any of them meets inside, so that none waits.

        The work inside must not use collectives.
        """
        try:
            yield
        except RunError as error:
            self.gather([str(error), error.exit_status])
            raise
        for failure in self.gather(None):
            if failure is not None:
                message, exit_status = failure
                error_elsewhere = RunError(message)
                error_elsewhere.exit_status = exit_status
                raise error_elsewhere

    def on_main(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0, and give every rank its result, as JSON, or its `RunError`."""
        result: Any = None
        with self.propagate_errors():
            if self.is_main:
                result = work()
        return self.gather(result)[0]

    def stop_if_signalled(self) -> None:
        """Raise `Interrupted` on all ranks if any of them has been asked to stop."""
        signal_number = max(self.gather(self.stop_signal))
        if signal_number:
            raise Interrupted(signal_number)

    def explain_lost_rank(self, error: RuntimeError) -> RunError | None:
        """Return the message for a collective that failed, or None if `error` is something else."""
        is_collective = isinstance(error, dist.DistError) or "gloo" in str(error).lower()
        if self.size == 1 or not is_collective:
            return None
        return RunError(
            f"Rank {self.rank} lost contact with another rank, which died or took longer than "
            "parallel.timeout_seconds. Repeat the command to resume from the last checkpoint. "
            f"({first_line(error)})"
        )

    def _add_host_group(self) -> int:
        group = None
        if self.size > 1:
            group = dist.new_group(backend="gloo", timeout=self._timeout)
        self._host_groups.append(group)
        return len(self._host_groups) - 1

    @property
    def _host_group(self) -> Any:
        return self._host_groups[getattr(self._thread_state, "group_index", 0)]


def _join_launch(on_gpu: bool, timeout: timedelta) -> Accelerator:
    """Let Accelerate read the launcher's variables, start the process group and pick a device."""
    atexit.unregister(_leave_launch)  # after a crash, leaving would wait for the other ranks
    choose_gloo_interface()
    is_joined = dist.is_initialized() and dist.get_world_size() > 1
    if is_joined and dist.get_backend() == ("gloo" if on_gpu else "nccl"):
        raise UserError(
            f"These ranks have already joined over {dist.get_backend()}, which does not serve this "
            "run's hardware. Start new processes for it."
        )
    if not is_joined:
        # An earlier run in this process may have chosen another device.
        AcceleratorState._reset_state(reset_partial_state=True)
    # Accelerate shards one model only, and none on a CPU, so `Parallelizer` does that instead.
    with patch_environment(ACCELERATE_USE_FSDP="false"):
        try:
            return Accelerator(
                cpu=not on_gpu,
                mixed_precision="no",
                kwargs_handlers=[InitProcessGroupKwargs(backend=None, timeout=timeout)],
            )
        except NotImplementedError as error:  # it names the variables that such cards need
            raise UserError(str(error)) from error


def _leave_launch() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
