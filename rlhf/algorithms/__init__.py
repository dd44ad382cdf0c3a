"""The mathematics of the algorithms, as functions from tensors to tensors.

In shapes, B counts the responses and T the positions up to the end of the longest one. A mask is
true at the tokens that the policy chose, and false at padding and observations.

To add an algorithm, subclass `Advantage` or `Loss`. The examples assume `import torch`,
`from rlhf.algorithms import *`, and an import of the name that they show.
"""

from rlhf.algorithms.advantages import (
    GAE,
    GreedyBaseline,
    GroupRelative,
    LeaveOneOut,
    WhitenedGroup,
    WhitenedReturn,
    group_advantages,
    leave_one_out_advantages,
)
from rlhf.algorithms.aggregation import aggregate, aggregation_weights
from rlhf.algorithms.batch import Batch
from rlhf.algorithms.distillation import ZeroAdvantage
from rlhf.algorithms.dppo import DPPO
from rlhf.algorithms.gdpo import GDPO
from rlhf.algorithms.kl import adapt_kl_coef, approx_kl, exact_entropy, exact_kl, kl_estimate
from rlhf.algorithms.losses import (
    CISPO,
    GSPO,
    Clip,
    cispo_loss,
    clip_loss,
    importance_ratio,
    sequence_ratio,
    value_loss,
)
from rlhf.algorithms.m2po import M2PO, m2po_keep
from rlhf.algorithms.masked import masked_mean, masked_var, whiten
from rlhf.algorithms.parts import Advantage, Loss, TokenLoss
from rlhf.algorithms.regression import APO, REBEL, OptimalAdvantage, optimal_value
from rlhf.algorithms.returns import discounted_returns, gae, vector_gae
from rlhf.algorithms.sapo import SAPO
from rlhf.algorithms.shaping import penalize, token_rewards

__all__ = [
    "APO",
    "CISPO",
    "DPPO",
    "GAE",
    "GDPO",
    "GSPO",
    "M2PO",
    "REBEL",
    "SAPO",
    "Advantage",
    "Batch",
    "Clip",
    "GreedyBaseline",
    "GroupRelative",
    "LeaveOneOut",
    "Loss",
    "OptimalAdvantage",
    "TokenLoss",
    "WhitenedGroup",
    "WhitenedReturn",
    "ZeroAdvantage",
    "adapt_kl_coef",
    "aggregate",
    "aggregation_weights",
    "approx_kl",
    "cispo_loss",
    "clip_loss",
    "discounted_returns",
    "exact_entropy",
    "exact_kl",
    "gae",
    "group_advantages",
    "importance_ratio",
    "kl_estimate",
    "leave_one_out_advantages",
    "m2po_keep",
    "masked_mean",
    "masked_var",
    "optimal_value",
    "penalize",
    "sequence_ratio",
    "token_rewards",
    "value_loss",
    "vector_gae",
    "whiten",
]
