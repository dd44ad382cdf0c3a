"""fp16's loss scale: a factor on the loss that keeps small gradients from rounding to 0."""

from dataclasses import dataclass

_FIRST_SCALE = 2.0**16
_LARGEST_SCALE = 2.0**24
_GROWTH_INTERVAL = 200  # optimiser steps
_BACKOFF = 8
# A gradient that is not finite at any of this many scales has another cause than the scale.
MAX_TRIES = 8


@dataclass
class LossScale:
    """The scale is a power of two, so dividing by it again is exact. All ranks hold the same.

    Attributes:
        value: The factor.
        steady_steps: The finite gradients since it last changed.
    """

    value: float = _FIRST_SCALE
    steady_steps: float = 0

    def shrink(self) -> None:
        """Follow an overflow."""
        self.value, self.steady_steps = self.value / _BACKOFF, 0

    def count_step(self) -> None:
        """Follow a finite gradient, and after many of them try a larger scale."""
        self.steady_steps += 1
        if self.steady_steps >= _GROWTH_INTERVAL:
            self.value, self.steady_steps = min(2 * self.value, _LARGEST_SCALE), 0
