"""The KL penalty that keeps the policy near its reference, and the control of its strength."""

from typing import TYPE_CHECKING, Any

from rlhf.algorithms import adapt_kl_coef
from rlhf.config.checks import check_kl, check_kl_horizon
from rlhf.config.schema import KLConfig
from rlhf.config.schema.option import section

if TYPE_CHECKING:
    from rlhf.core.experience import Experience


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
        check_kl(self.options)
        self.coef = coef

    def adapt(self, experience: "Experience[Any]") -> None:
        """Choose the next step's `coef`. Every rank must call this, once after each update.

        Args:
            experience: What the step trained on. Its `metrics["kl/ref"]` is the mean KL of a
                response, and is the same on every rank.
        """
        options = self.options
        if options.target is None:
            return
        responses = experience.batch.size
        check_kl_horizon(options, responses)
        kl = experience.metrics["kl/ref"]
        self.coef = adapt_kl_coef(self.coef, kl, options.target, responses, options.horizon)

    @property
    def is_adaptive(self) -> bool:
        """Whether `adapt` may change the coefficient."""
        return self.options.target is not None or type(self).adapt is not KL.adapt

    @property
    def needs_reference(self) -> bool:
        """Whether the KL is penalised, steered or measured."""
        return self.options.coef > 0 or self.options.measure or self.is_adaptive

    def coef_in(self, placement: str) -> float:
        """Return the weight of the penalty in the `reward`, or in the `loss`."""
        return self.coef if self.options.placement == placement else 0.0
