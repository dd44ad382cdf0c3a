"""The options of the objective and of the updates that minimise it."""

import math
from dataclasses import dataclass, replace
from typing import Any

from rlhf.config.schema.option import EVERY_RUN, SUPERVISED, Tag, option


@dataclass(frozen=True)
class AlgorithmConfig:
    """The advantage estimator, the policy loss, and how token losses become one number."""

    name: str = option(
        "ppo", "The algorithm's name, which `algorithm=NAME` sets.", tags=Tag.FIXED | Tag.RECORDED
    )
    advantage: dict[str, Any] = option(
        {},
        "The advantage estimator: its `name` (built in, or `FILE.py:CLASS`) and its options.",
        tags=Tag.FIXED,
    )
    loss: dict[str, Any] = option(
        {},
        "The policy loss: its `name` (built in, or `FILE.py:CLASS`) and its options.",
        tags=Tag.FIXED,
    )
    aggregation: str = option(
        "token_mean",
        "How the losses of tokens are weighted in the loss of a minibatch.",
        choices=(
            "token_mean",
            "seq_mean_token_mean",
            "seq_mean_token_sum",
            "seq_mean_token_sum_norm",
            "masked_mean_ratio",
        ),
        tags=Tag.FIXED,
    )
    entropy_coef: float = option(0.0, "The weight of the entropy bonus.", least=0)
    correction: str = option(
        "auto",
        "The importance correction for samples that are stale or come from a server. `auto` is "
        "`decoupled` unless the loss needs none. A `mask_` correction drops a token or a "
        "response whose weight is out of bounds, and applies to fresh samples too.",
        choices=("auto", "decoupled", "mask_token", "mask_product", "mask_geometric", "none"),
    )
    correction_cap: float = option(
        2.0, "The largest importance weight that `algorithm.correction` applies.", least=1
    )
    correction_floor: float = option(
        0.0, "The smallest importance weight that a `mask_` correction keeps.", least=0, below=1
    )
    resample_rounds: int = option(
        0,
        "Groups whose scores are all equal are replaced by new ones, in at most this many rounds. "
        "0 turns resampling off.",
        least=0,
        tags=Tag.LANGUAGE,
    )

    @property
    def uses_reward(self) -> bool:
        """Whether it learns from the reward. Otherwise it learns from a teacher alone."""
        return self.advantage.get("name") != "zero"

    @property
    def mask_level(self) -> str | None:
        """The level of a masked correction, such as `token`, or None for any other correction."""
        if self.correction.startswith("mask_"):
            return self.correction.removeprefix("mask_")
        return None


@dataclass(frozen=True)
class KLConfig:
    """The KL penalty that keeps the policy near the reference model."""

    coef: float = option(
        0.001,
        "The weight of the KL divergence to the reference model. 0 turns the penalty off.",
        least=0,
    )
    placement: str = option(
        "reward",
        "Whether the KL penalty is subtracted from the reward or added to the loss.",
        choices=("reward", "loss"),
    )
    estimator: str = option(
        "k1",
        "How the KL divergence is estimated. `k1` works only in the reward. `reverse` and "
        "`forward` are exact, and need a choice policy.",
        choices=("k1", "k2", "k3", "k3_plus", "k3_ratio", "reverse", "forward"),
    )
    target: float | None = option(
        None,
        "The KL divergence to aim for, in nats per response, by adapting `kl.coef`. Null keeps "
        "the coefficient fixed.",
        above=0,
    )
    horizon: int | None = option(
        None,
        "With `kl.target`, the coefficient changes by at most 20% over this many responses, as in "
        "TRL and verl. Null lets it change as fast as reaching the target takes.",
        least=1,
    )
    measure: bool = option(
        False,
        "If true, the reference model is loaded to log `kl/ref` even when nothing else needs it.",
    )
    controller: str | None = option(
        None,
        "A subclass of `rlhf.KL`, as `FILE.py:CLASS`, whose `adapt` chooses each step's "
        "coefficient.",
        tags=Tag.FIXED,
    )
    reset_every: int | None = option(
        None,
        "The policy becomes the new reference after each this many steps. Null keeps the model "
        "that the run began with.",
        least=1,
    )

    @property
    def is_exact(self) -> bool:
        """Whether the estimator sums over all choices, as only a choice policy can."""
        return self.estimator in ("reverse", "forward")


@dataclass(frozen=True)
class UpdateConfig:
    """How a rollout is divided into optimiser steps and forward passes."""

    epochs: int = option(1, "The number of passes over each rollout.", least=1)
    minibatches: int = option(
        1, "The number of optimiser steps in one pass over a rollout.", least=1
    )
    microbatch_tokens: int | str = option(
        "auto",
        "The most tokens in one forward pass. It bounds memory, and changes the result only by "
        "rounding. `auto` is 1024 on a CPU. On a GPU it follows the free memory, and so do the "
        "responses in flight.",
        least=1,
        choices=("auto",),
        tags=Tag.INCIDENTAL,
        read_by=EVERY_RUN,
    )
    target_kl: float | None = option(
        None,
        "A step's updates end early when `policy/approx_kl` passes 1.5 times this. Null never "
        "ends them early.",
        above=0,
    )
    max_skipped: int = option(
        3,
        "The run stops after this many non-finite gradients in a row.",
        least=1,
        read_by=EVERY_RUN,
    )

    @property
    def is_auto(self) -> bool:
        """Whether the microbatch is to be sized once the models are on the device."""
        return self.microbatch_tokens == "auto"

    def on_cpu(self) -> "UpdateConfig":
        """Settle `auto` for a CPU, where a larger microbatch is no faster whatever is free."""
        return replace(self, microbatch_tokens=1024) if self.is_auto else self

    @property
    def token_budget(self) -> int:
        """The most tokens in a pass that is not sized, such as a prefill or a reward model's."""
        return 4096 if self.is_auto else int(self.microbatch_tokens)

    @property
    def head_chunk_size(self) -> int:
        """The most tokens whose logits exist at once. Those are far larger than activations."""
        return max(16, self.token_budget // 4)


@dataclass(frozen=True)
class SupervisedConfig:
    """Training from labels: SFT, reward modelling, DPO, and a choice policy's warm start."""

    batch_size: int = option(
        32,
        "The number of demonstrations or preference pairs in a step, over all ranks.",
        least=1,
        read_by=(*SUPERVISED, "choice"),
    )
    epochs: float | None = option(
        None,
        "The number of passes over the data, from which `run.steps` is computed. Null leaves "
        "`run.steps` as it is.",
        above=0,
        tags=Tag.ENDING,
    )
    start_epochs: float = option(
        0.0,
        "The number of supervised passes over the labels that a choice policy makes before PPO.",
        least=0,
        read_by=("choice",),
    )
    start_lr: float = option(
        1e-4,
        "The learning rate of the passes of `supervised.start_epochs`. It decays linearly.",
        least=0,
        read_by=("choice",),
    )
    max_tokens: int | None = option(
        None,
        "Examples with more tokens than this are dropped. With null, one that is too long for the "
        "model follows `data.strict`.",
        least=1,
        tags=Tag.ENCODING,
    )
    margin: float = option(
        0.0,
        "The margin by which a chosen response should win. It is added to each pair's own "
        "`margin` column.",
        least=0,
        read_by=("reward_model", "dpo"),
    )
    centering: float = option(
        0.01,
        "The weight of the loss term that holds a reward model's scores around 0.",
        least=0,
        read_by=("reward_model",),
    )
    beta: float = option(
        0.1,
        "DPO's beta. A higher value keeps the policy closer to the reference model.",
        above=0,
        read_by=("dpo",),
    )


@dataclass(frozen=True)
class OptimConfig:
    """The optimiser and its learning-rate schedule."""

    name: str = option(
        "adamw",
        "The optimiser of the matrices in a model's blocks; all else takes AdamW. `adamw_8bit` "
        "needs the `quantization` extra. `muon` takes `optim.beta1` as its momentum.",
        choices=("adamw", "adamw_8bit", "muon"),
        tags=Tag.FIXED,
    )
    lr: float | str = option(
        "auto",
        "The policy's learning rate. In RL, `auto` follows how far each update moves the policy. "
        "In a supervised stage, and for a choice policy, it is a fixed rate that suits the model.",
        least=0,
        choices=("auto",),
    )
    schedule: str = option(
        "constant",
        "The learning-rate schedule. `linear` and `cosine` decay towards `optim.final_lr` at "
        "`run.steps`.",
        choices=("constant", "linear", "cosine"),
    )
    final_lr: float = option(
        0.0,
        "The policy's learning rate at the end of a decay. A critic's falls in proportion.",
        least=0,
    )
    warmup_steps: int = option(
        0, "The learning rates rise to their full values over this many steps.", least=0
    )
    warmup_ratio: float | None = option(
        None,
        "The warm-up as a share of `run.steps`, rounded up. Null means `optim.warmup_steps`.",
        least=0,
        below=1,
    )
    beta1: float = option(
        0.9, "The decay rate of Adam's average of the gradient.", least=0, below=1
    )
    beta2: float = option(
        0.999, "The decay rate of Adam's average of the squared gradient.", least=0, below=1
    )
    eps: float = option(1e-8, "The constant that Adam adds to its denominator.", above=0)
    weight_decay: float = option(0.0, "The decoupled weight decay of AdamW.", least=0)
    max_grad_norm: float | None = option(
        1.0,
        "The policy's and the critic's gradients are each clipped to this norm. Null turns "
        "clipping off.",
        above=0,
    )

    def warmup_of(self, steps: int) -> int:
        """Return the length of the warm-up in a run of so many steps."""
        if self.warmup_ratio is None:
            return self.warmup_steps
        return math.ceil(round(self.warmup_ratio * steps, 6))
