"""A record of every block of memory that a planned step takes and gives back."""

import functools
import sys
import weakref
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from types import FrameType

from torch import Tensor, UntypedStorage

from rlhf.distributed.tensors import local_shard

TRAINED = "trained models"
FROZEN = "frozen models"
ACTIVATIONS = "activations"
LOGITS = "logits"
GATHERED = "gathered layers"
GRADIENTS = "gradients"
OPTIMIZER = "optimiser state"
SAMPLER_WEIGHTS = "sampler's weights"
CACHE = "KV cache"
BUCKETS = "DDP's buckets"
PARTS = (
    TRAINED,
    FROZEN,
    OPTIMIZER,
    GRADIENTS,
    BUCKETS,
    GATHERED,
    SAMPLER_WEIGHTS,
    CACHE,
    ACTIVATIONS,
    LOGITS,
)

# A block belongs to the part of the innermost of these modules that asked for it, until `name` says
# otherwise. A model that runs inside one of them has activations.
_PART_OF_MODULE = {
    "transformers.models": ACTIVATIONS,
    "torch.distributed.fsdp": GATHERED,
    "rlhf.models.head": LOGITS,
    "rlhf.kernels.cuda.head": LOGITS,
    "rlhf.kernels.cpu.head": LOGITS,
    "rlhf.inference.sampling": LOGITS,
    "rlhf.inference.cache": CACHE,
    "rlhf.inference.cpu_cache": CACHE,
    "rlhf.inference.sampler_model": SAMPLER_WEIGHTS,
}


@dataclass(eq=False)
class _Block:
    part: str
    on_host: bool
    size: int = 0


class Ledger:
    """Follows the storages that it is shown, for as long as they live.

    Attributes:
        phase: What the step is doing.
        allocated: The bytes that are live on the device.
        peak: The most of those since the attribute was last set.
        host_peak: The most bytes that the device's tensors have taken up on the host.
        exchanged: The bytes that this rank has received from others, by phase.
    """

    def __init__(self) -> None:
        self.phase = "load"
        self.allocated = 0
        self.peak = 0
        self.host_peak = 0
        self.exchanged: Counter[str] = Counter()
        self._on_host = 0
        self._blocks: dict[int, _Block] = {}
        self._changes: list[tuple[_Block, int]] = []
        # For each phase, its most bytes, and how many changes had been made by then.
        self._peaks: dict[str, tuple[int, int]] = {}

    def add(self, storage: UntypedStorage, on_host: bool) -> None:
        """Follow a storage, unless that is being done."""
        key = storage._cdata
        if key not in self._blocks:
            self._blocks[key] = _Block(_part_of_caller(), on_host)
            weakref.finalize(storage, self._remove, key).atexit = False
        self.update(storage)

    def update(self, storage: UntypedStorage) -> None:
        """Take note of a storage's size, which FSDP2 changes in place."""
        block = self._blocks.get(storage._cdata)
        if block is not None:
            self._resize(block, storage.nbytes())

    def name(self, tensors: Iterable[Tensor], part: str) -> None:
        """Count the tensors under `part`, from when they were made."""
        for tensor in tensors:
            block = self._blocks.get(local_shard(tensor).untyped_storage()._cdata)
            if block is not None:
                block.part = part

    def name_the_rest(self, part: str) -> None:
        """Count under `part` all that is live and would count as activations."""
        for block in list(self._blocks.values()):
            if block.part == ACTIVATIONS:
                block.part = part

    def parts_by_phase(self) -> dict[str, dict[str, int]]:
        """Return the bytes of each part of the device's memory, at the peak of each phase."""
        phases = {}
        for phase, (_, num_changes) in self._peaks.items():
            parts: Counter[str] = Counter()
            for block, change in self._changes[:num_changes]:
                parts[block.part] += change
            phases[phase] = dict(+parts)
        return phases

    def _remove(self, key: int) -> None:
        self._resize(self._blocks.pop(key), 0)

    def _resize(self, block: _Block, size: int) -> None:
        change = size - block.size
        if not change:
            return
        block.size = size
        if block.on_host:
            self._on_host += change
            self.host_peak = max(self.host_peak, self._on_host)
            return
        self._changes.append((block, change))
        self.allocated += change
        self.peak = max(self.peak, self.allocated)
        phase_peak, _ = self._peaks.get(self.phase, (0, 0))
        if change > 0 and self.allocated > phase_peak:
            self._peaks[self.phase] = (self.allocated, len(self._changes))


@functools.cache
def _part_of_module(module: str) -> str | None:
    return next((part for key, part in _PART_OF_MODULE.items() if module.startswith(key)), None)


def _part_of_caller() -> str:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if part := _part_of_module(frame.f_globals.get("__name__", "")):
            return part
        frame = frame.f_back
    return ACTIVATIONS
