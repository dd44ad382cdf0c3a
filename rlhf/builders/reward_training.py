"""A language model under a score head, to be trained into a reward model."""

from dataclasses import dataclass

import torch
from torch import nn
from transformers import AutoModelForSequenceClassification, PreTrainedTokenizerBase

from rlhf.config.schema import Config
from rlhf.distributed.world import World
from rlhf.errors import UserError
from rlhf.builders.models import make_trainable
from rlhf.models.capabilities import enable_fast_path
from rlhf.inference.sampler_model import InferenceCopy
from rlhf.models.loading import Pretrained, transformer_layers
from rlhf.models.actor_critic import Critic, ValueHead
from rlhf.utils.seeding import derive_seed


@dataclass
class TrainedScorer:
    network: Critic
    runner: nn.Module
    whole: InferenceCopy  # as the sequence classifier that is exported


def load_scorer(
    source: Pretrained,
    config: Config,
    tokenizer: PreTrainedTokenizerBase,
    last_token: int,
    world: World,
) -> TrainedScorer:
    """Collective. A reward model keeps its head, and a language model gets a new one. `last_token` ends an example."""
    is_new = not source.is_classifier
    if is_new:
        source.config.num_labels = 1
    source.config.pad_token_id = _separate_padding(tokenizer, last_token)
    model = source.load(
        AutoModelForSequenceClassification, "language or reward model", new_head=is_new
    )
    score = getattr(model, "score", None)
    if not isinstance(score, nn.Linear) or score.out_features != 1:
        raise UserError(
            f"model.name={source.name} must be a causal language model, or such a model with a single score."
        )
    model.score = head = ValueHead(score.in_features, bias=score.bias is not None)
    if is_new:
        generator = torch.Generator().manual_seed(derive_seed(config.run.seed, "score"))
        nn.init.normal_(head.weight, std=(score.in_features + 1) ** -0.5, generator=generator)
    else:
        head.load_state_dict(score.state_dict())
    enable_fast_path(model.base_model, "reward model")
    whole, network = InferenceCopy(model, world), Critic(model.base_model, head)
    make_trainable(network.model, config, world, "reward model")
    return TrainedScorer(
        network, world.place_trained(network, transformer_layers(network.model)), whole
    )


def _separate_padding(tokenizer: PreTrainedTokenizerBase, last: int) -> int | None:
    """Stock transformers scores the last token that is not padding, so padding must differ from `last`."""
    candidates = (tokenizer.pad_token_id, tokenizer.unk_token_id, *tokenizer.all_special_ids)
    tokenizer.pad_token_id = next(
        (token for token in candidates if token not in (None, last)), None
    )
    return tokenizer.pad_token_id
