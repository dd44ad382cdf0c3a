"""The optimisers of torch and bitsandbytes that `optim.name` chooses among."""

import re
from typing import Any

import torch
from torch import nn

from rlhf.config.schema import OptimConfig

_INSIDE_A_BLOCK = re.compile(r"\.\d+\.")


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
        from bitsandbytes.optim import AdamW8bit

        return AdamW8bit(groups, **settings)
    return torch.optim.AdamW(groups, fused=True, **settings)
