"""The KL penalty that keeps the policy near its reference, and the control of its strength."""

import math
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from rlhf.algorithms import adapt_kl_coef
from rlhf.config.checks import check_kl, check_kl_horizon
from rlhf.config.schema import KLConfig
from rlhf.config.schema.option import section
from rlhf.errors import UserError

if TYPE_CHECKING:
    from rlhf.core.experience import Experience


@dataclass
class KLControl:
    """Steers the logarithm of the coefficient by the KL's error, its trend and its sum.

    Attributes:
        scale: The coefficient at which, at the target, the penalty varies as much as the reward.
        level: The coefficient for a KL that rests at the target. None until the rewards differ.
        error: The KL's relative excess over the target, smoothed.
    """

    scale: float = 0.0
    level: float | None = None
    error: float = -1.0

    def next_coef(self, coef: float, kl: float, target: float, spread: float) -> float:
        """Return the next coefficient. `spread` is the deviation of what the penalty opposes."""
        if not math.isfinite(kl + spread):
            return coef
        if self.level is None:
            if not spread:
                return coef
            # A response's log-ratio has a variance of about twice the KL. The level begins on the
            # strict side, whatever the coefficient was, since an overshoot is slow to undo.
            self.scale = spread / math.sqrt(2 * target)
            self.level = 2 * self.scale
        trend = (min(kl / target - 1, 1.0) - self.error) / 2
        self.error = max(self.error + trend, -1.0)
        # The KL takes steps to arrive under any coefficient, so a large error adds little.
        level = self.level * math.exp(0.3 * min(max(self.error, -0.25), 0.5))
        self.level = min(max(level, 1e-4 * self.scale), 100 * self.scale)
        # Momentum carries the KL on, so the answer is to the error that lies a few steps ahead.
        return self.level * math.exp(1.5 * min(max(self.error + 4 * trend, -2.0), 1.5))

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


class KL:
    """The KL penalty. Give the same one to `make_experience` and to the `Updater`.

    For a controller of your own, override `adapt`. Checkpoints hold `coef`, and whatever your
    `state_dict` returns.

    Args:
        coef: The weight of the penalty at the start. 0 turns it off.
        target: The KL that `adapt` steers towards, in nats a response. None keeps `coef` fixed.
        **options: Any other keys of the `kl` section, such as `placement="loss"`, with which the
            estimator is `k3` unless you name one.

    Attributes:
        coef: The weight of the penalty now.

    Example:
        ```python
        class Fading(rlhf.KL):
            def adapt(self, experience):
                self.coef *= 0.99
        ```
    """

    def __init__(
        self, coef: float = KLConfig.coef, target: float | None = None, **options: Any
    ) -> None:
        if options.get("placement") == "loss":
            options.setdefault("estimator", "k3")
        self.options = section(KLConfig, options, coef=coef, target=target)
        if self.options.controller and type(self) is KL:
            raise UserError("KL takes no controller. Make your own subclass of it instead.")
        check_kl(self.options)
        self.coef = coef
        self.control = KLControl()

    def adapt(self, experience: "Experience[Any]") -> None:
        """Choose the next step's `coef`. Every rank must call this, once after each update.

        Args:
            experience: What the step trained on. Its `metrics["kl/ref"]` is the mean KL of a
                response, and is the same on every rank.
        """
        options = self.options
        if options.target is None:
            return
        batch, kl = experience.batch, experience.metrics["kl/ref"]
        if options.horizon is not None:
            check_kl_horizon(options, batch.size)
            self.coef = adapt_kl_coef(self.coef, kl, options.target, batch.size, options.horizon)
            return
        spread = experience.scores.spread
        if options.placement == "loss" or spread is None or "teacher/kl" in experience.metrics:
            spread = batch.mean(batch["advantages"].square()).sqrt().item()
        self.coef = self.control.next_coef(self.coef, kl, options.target, spread)

    @property
    def is_adaptive(self) -> bool:
        """Whether `adapt` may change the coefficient."""
        return self.options.target is not None or type(self).adapt is not KL.adapt

    @property
    def needs_reference(self) -> bool:
        """Whether the KL is penalised, steered or measured."""
        return max(self.coef, self.options.coef) > 0 or self.options.measure or self.is_adaptive

    def coef_in(self, placement: str) -> float:
        """Return the weight of the penalty in the `reward`, or in the `loss`."""
        return self.coef if self.options.placement == placement else 0.0
