"""AdamW over the policy and the critic, with its schedule, gradient clipping and saved state."""

import math
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn

from rlhf.config.schema import Config, OptimConfig
from rlhf.distributed.world import local_shard, placed_like, total_norm
from rlhf.errors import UserError

_DEFAULT_CRITIC_LR = {"shared": 1e-3, "separate": 1e-5}


def schedule_factor(options: OptimConfig, step: int, steps: int) -> float:
    """What the learning rates are multiplied by in `step`, counted from 1. It reaches 0 only after the last."""
    if step <= options.warmup_steps:
        return step / options.warmup_steps
    done = (step - 1 - options.warmup_steps) / (steps - options.warmup_steps)
    return {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[
        options.schedule
    ]


class Optimizer:
    def __init__(self, trained: dict[str, dict[str, nn.Parameter]], config: Config) -> None:
        """`trained` holds the parameters by name, under `policy` and `critic`."""
        self._options, self._steps = config.optim, config.run.steps
        self._weights = {
            f"{role}.{name}": weight
            for role, part in trained.items()
            for name, weight in part.items()
        }
        critic_lr = (
            _DEFAULT_CRITIC_LR[config.critic.kind] if config.critic.lr is None else config.critic.lr
        )
        self._rates = {"policy": config.optim.lr, "critic": critic_lr}
        self.skipped_in_a_row = 0
        self._adam = torch.optim.AdamW(
            [{"params": list(part.values()), "role": role} for role, part in trained.items()],
            betas=(config.optim.beta1, config.optim.beta2),
            eps=config.optim.eps,
            weight_decay=config.optim.weight_decay,
            fused=True,
        )

    def schedule(self, step: int) -> dict[str, float]:
        """Set the rates for `step`, and return them as metrics."""
        for group in self._adam.param_groups:
            group["lr"] = self._rates[group["role"]] * schedule_factor(
                self._options, step, self._steps
            )
        return {f"{group['role']}/lr": group["lr"] for group in self._adam.param_groups}

    def step(self) -> dict[str, float] | None:
        """Collective: the gradient norms before clipping; None, with nothing changed, if one is not finite.

        Every rank has the same gradient, so all decide alike. A parameter without one does not even decay.
        """
        by_role = {
            g["role"]: [p.grad for p in g["params"] if p.grad is not None]
            for g in self._adam.param_groups
        }
        norms = {
            role: total_norm(gradients).item() for role, gradients in by_role.items() if gradients
        }
        is_finite = all(map(math.isfinite, norms.values()))
        self.skipped_in_a_row = 0 if is_finite else self.skipped_in_a_row + 1
        if is_finite:
            limit = self._options.max_grad_norm
            for role, norm in norms.items():
                if limit is not None and norm > limit:
                    torch._foreach_mul_(
                        [local_shard(gradient) for gradient in by_role[role]], limit / norm
                    )
            self._adam.step()
        self.discard_gradients()
        return norms if is_finite else None

    def discard_gradients(self) -> None:
        self._adam.zero_grad()

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """The trained weights and Adam's state."""
        for name, weight in self._weights.items():
            yield f"weight/{name}", weight
            for kind, value in sorted(self._adam.state.get(weight, {}).items()):
                yield f"{kind}/{name}", value

    @torch.no_grad()
    def load(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        missing = set(self._weights)
        for key, value in tensors:
            kind, _, name = key.partition("/")
            weight = self._weights.get(name)
            if weight is None or (kind != "step" and value.shape != weight.shape):
                raise UserError(
                    f"The checkpoint's {name} does not fit this model. Choose a new run.dir."
                )
            if kind == "weight":
                weight.copy_(placed_like(value, weight))
                missing.discard(name)
            else:
                self._adam.state[weight][kind] = (
                    value.to(weight.device) if kind == "step" else placed_like(value, weight)
                )
        if missing:
            raise UserError(
                f"The checkpoint has no weights for {min(missing)}. Choose a new run.dir."
            )
