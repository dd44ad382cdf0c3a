"""The optimiser of the policy and the critic: its schedule, gradient clipping and saved state."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import astuple
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rlhf.checkpoint.tensors import StoredTensor
from rlhf.config.schema import OptimConfig
from rlhf.core.loss_scale import LossScale
from rlhf.distributed.tensors import local_shard, total_norm
from rlhf.errors import UserError
from rlhf.kernels.foreach import scale_all
from rlhf.models.adapters.quantization import import_bitsandbytes_quietly
from rlhf.models.loading.stored_names import StoredNames

# These states of 8-bit AdamW are tables and scales, which do not have their parameter's shape.
_UNSHAPED_STATES = ("qmap1", "qmap2", "absmax1", "absmax2")
_INSIDE_A_BLOCK = re.compile(r"\.\d+\.")
_LOSS_SCALE = "loss_scale/state"


class ParameterGroup(NamedTuple):
    """The parameters of the policy or of the critic, by name, and their peak learning rate."""

    parameters: dict[str, nn.Parameter]
    lr: float


def schedule_factor(config: OptimConfig, step: int, total_steps: int, peak: float = 0.0) -> float:
    """Return the learning rates' factor in `step`, counted from 1. `peak` is `auto`'s rate.

    A decay reaches its final value only after the last step.
    """
    warmup_steps = config.warmup_of(total_steps)
    if step <= warmup_steps:
        return step / warmup_steps
    if config.schedule == "constant":
        return 1.0
    fraction_done = (step - 1 - warmup_steps) / (total_steps - warmup_steps)
    remaining = 1 - fraction_done
    if config.schedule == "cosine":
        remaining = (1 + math.cos(math.pi * fraction_done)) / 2
    lr = max(peak, config.final_lr) if isinstance(config.lr, str) else config.lr
    final_factor = config.final_lr / lr if lr else 0.0
    return final_factor + (1 - final_factor) * remaining


class Optimizer:
    """Updates each role's parameters at the role's own rate, and clips each role's gradient alone.

    Args:
        groups: The parameters by role, which is `policy` or `critic`.
        config: The config's `optim` section.
        total_steps: The length of the run, which a decay or `warmup_ratio` needs.
        loss_scale: That of the passes in fp16, which is saved with the optimiser's state.

    Attributes:
        skipped_in_a_row: How many of the latest gradients were not finite.
    """

    def __init__(
        self,
        groups: dict[str, ParameterGroup],
        config: OptimConfig,
        total_steps: int | None,
        loss_scale: LossScale | None = None,
    ) -> None:
        self.loss_scale = loss_scale
        self.skipped_in_a_row = 0
        self._groups = groups
        self._rates = {role: group.lr for role, group in groups.items()}
        self._rate_taken = 0.0
        self.options = config
        self.total_steps = total_steps
        self._parameters = {
            f"{role}.{name}": parameter
            for role, group in groups.items()
            for name, parameter in group.parameters.items()
        }
        # A rule is the name of a torch optimiser. `optim.name` applies to some parameters only.
        self._rules = {
            name: rule_for(config, name, parameter) for name, parameter in self._parameters.items()
        }
        self._optimizers = {
            rule: build_rule(rule, self._torch_groups(rule), config)
            for rule in dict.fromkeys(self._rules.values())
        }

    def parameters(self) -> Iterable[nn.Parameter]:
        """Return all that it updates."""
        return self._parameters.values()

    def scale_metrics(self) -> dict[str, float]:
        """Return the loss scale as a metric, if there is one."""
        return {"update/loss_scale": self.loss_scale.value} if self.loss_scale else {}

    def schedule(self, step: int, peak: float | None = None) -> dict[str, float]:
        """Set the learning rates for `step`, and return them as metrics.

        `peak` replaces the policy's rate before the schedule.
        """
        options = self.options
        if peak is not None:
            self._groups["policy"] = self._groups["policy"]._replace(lr=peak)
        needs_length = options.schedule != "constant" or options.warmup_ratio is not None
        if needs_length and (self.total_steps is None or step > self.total_steps):
            raise UserError(
                f"The schedule needs the length of the run, which has reached step {step}. Give "
                "the Updater steps."
            )
        factor = schedule_factor(options, step, self.total_steps or step, self._groups["policy"].lr)
        self._rates = {role: group.lr * factor for role, group in self._groups.items()}
        return {f"{role}/lr": rate for role, rate in self._rates.items()}

    def step(self, keep_gradients: bool = False) -> dict[str, float] | None:
        """Apply the gradients, and clear them unless `retake` follows. Every rank must call this.

        A parameter without a gradient stays as it is: weight decay does not reach it either.

        Returns:
            Each role's gradient norm before clipping. If one is not finite, nothing changes and
            the result is None. Every rank has the same gradient, so all decide alike.
        """
        gradients = self._gradients_by_role()
        norms = {role: total_norm(tensors).item() for role, tensors in gradients.items()}
        if not all(map(math.isfinite, norms.values())):
            self.skipped_in_a_row += 1
            self.discard_gradients()
            return None
        self.skipped_in_a_row = 0
        max_norm = self.options.max_grad_norm
        for role, norm in norms.items():
            if max_norm is not None and norm > max_norm:
                scale_all([local_shard(gradient) for gradient in gradients[role]], max_norm / norm)
        self._apply(self._rates)
        self._rate_taken = self._rates["policy"]
        if not keep_gradients:
            self.discard_gradients()
        return norms

    def retake(self, rate: float) -> None:
        """Make the policy's last step the optimiser's first, and one at another rate.

        From an empty state, one gradient always gives the same direction. So a further step at
        the difference of the two rates does this, without a copy of the weights.
        """
        for name, parameter in self._parameters.items():
            if name.startswith("policy."):
                self._optimizers[self._rules[name]].state.pop(parameter, None)
            else:
                parameter.grad = None
        self._apply(self._rates | {"policy": rate - self._rate_taken})
        self._rate_taken = rate

    def _apply(self, rates: dict[str, float]) -> None:
        for optimizer in self._optimizers.values():
            for torch_group in optimizer.param_groups:
                torch_group["lr"] = rates[torch_group["role"]]
            optimizer.step()

    def discard_gradients(self) -> None:
        """Free the gradients without applying them."""
        for optimizer in self._optimizers.values():
            optimizer.zero_grad()

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Yield what a checkpoint holds, as `weight/NAME`, `exp_avg/NAME` and so on."""
        if self.loss_scale:
            yield _LOSS_SCALE, torch.tensor(astuple(self.loss_scale), dtype=torch.float64)
        for name, parameter in self._parameters.items():
            yield f"weight/{name}", parameter
            for kind, value in sorted(self._state_of(name).items()):
                if kind == "step":
                    value = torch.as_tensor(value)  # bitsandbytes counts in plain integers
                elif kind in _UNSHAPED_STATES:
                    value = value.clone()  # all parameters share a table, and a file cannot
                yield f"{kind}/{name}", value

    @torch.no_grad()
    def load(self, tensors: Iterable[tuple[str, StoredTensor]]) -> None:
        """Take back what `tensors` gave, from a checkpoint. Every rank must call this."""
        missing = set(self._parameters)
        names = StoredNames(self._parameters)
        for key, value in tensors:
            if key == _LOSS_SCALE:
                if self.loss_scale:  # The run may go on in another precision.
                    self.loss_scale.value, self.loss_scale.steady_steps = value.read().tolist()
                continue
            kind, _, stored_name = key.partition("/")
            if names.is_obsolete(stored_name):
                continue
            name = names.find(stored_name)
            has_any_shape = kind == "step" or kind in _UNSHAPED_STATES
            if name is None or not (has_any_shape or value.shape == self._parameters[name].shape):
                raise UserError(
                    f"The checkpoint's {stored_name} does not fit this model. Choose a new run.dir."
                )
            parameter = self._parameters[name]
            if kind == "weight":
                parameter.copy_(value.read_like(parameter))
                missing.discard(name)
            elif kind == "step" and self._rules[name] == "adamw_8bit":
                self._state_of(name)[kind] = int(value.read())
            elif has_any_shape:
                self._state_of(name)[kind] = value.read().to(parameter.device)
            else:
                self._state_of(name)[kind] = value.read_like(parameter)
        if missing:
            raise UserError(
                f"The checkpoint has no weights for {min(missing)}. Choose a new run.dir."
            )

    def _torch_groups(self, rule: str) -> list[dict[str, Any]]:
        by_role = defaultdict(list)
        for name, parameter in self._parameters.items():
            if self._rules[name] == rule:
                role = name.partition(".")[0]
                by_role[role].append(parameter)
        return [{"params": parameters, "role": role} for role, parameters in by_role.items()]

    def _state_of(self, name: str) -> dict[str, Any]:
        return self._optimizers[self._rules[name]].state[self._parameters[name]]

    def _gradients_by_role(self) -> dict[str, list[Tensor]]:
        by_role = {}
        for role, group in self._groups.items():
            gradients = [p.grad for p in group.parameters.values() if p.grad is not None]
            if gradients:
                by_role[role] = gradients
        return by_role


def rule_for(config: OptimConfig, name: str, parameter: nn.Parameter) -> str:
    """Return the name of the optimiser that updates a parameter.

    Muon and 8-bit states are meant for the matrices of a model's blocks. Embeddings, heads, norms
    and biases always take AdamW, and so do stacks of experts under Muon.
    """
    if not _INSIDE_A_BLOCK.search(name) or parameter.ndim < 2:
        return "adamw"
    if config.name == "muon" and parameter.ndim > 2:
        return "adamw"
    return config.name


def build_rule(
    rule: str, groups: list[dict[str, Any]], config: OptimConfig
) -> torch.optim.Optimizer:
    """Return the optimiser that `rule_for` named, over torch's parameter groups."""
    if rule == "muon":
        # This scaling gives an update the size of AdamW's, so that one learning rate serves both.
        return torch.optim.Muon(
            groups,
            momentum=config.beta1,
            weight_decay=config.weight_decay,
            adjust_lr_fn="match_rms_adamw",
        )
    settings: dict[str, Any] = {
        "betas": (config.beta1, config.beta2),
        "eps": config.eps,
        "weight_decay": config.weight_decay,
    }
    if rule == "adamw_8bit":
        import_bitsandbytes_quietly()
        from bitsandbytes.optim import AdamW8bit

        return AdamW8bit(groups, **settings)
    return torch.optim.AdamW(groups, fused=True, **settings)
