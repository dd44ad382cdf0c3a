"""Put a score head on a language model, so that it can be trained into a reward model."""

import torch
from torch import nn
from transformers import PreTrainedTokenizerBase

from rlhf.errors import UserError
from rlhf.models.actor_critic import Critic, ValueHead
from rlhf.models.loading.loader import LoadedNetwork, ModelLoader
from rlhf.models.loading.pretrained import Pretrained
from rlhf.models.score_models import single_score_head
from rlhf.models.weights import ModelWeights
from rlhf.utils.seeding import derive_seed


def load_reward_model_to_train(
    loader: ModelLoader, source: Pretrained, pad_token_id: int | None, seed: int
) -> LoadedNetwork[Critic]:
    """A reward model keeps its head, and a language model gets a new one.

    Every rank must call this. The result's `weights` are those of a sequence classifier.
    """
    needs_head = not source.is_classifier
    config_changes = {"pad_token_id": pad_token_id}
    if needs_head:
        config_changes["num_labels"] = 1
    model, fingerprint = loader.reader.load(
        source, source.classifier_class, "language or reward model", needs_head, **config_changes
    )
    score = single_score_head(model)
    if score is None:
        raise UserError(
            f"model.name={source.name} cannot be trained into a reward model, since "
            f"{type(model).__name__} has no head `score` with a single output. Name a causal "
            "model of another family."
        )
    head = ValueHead(score.in_features, bias=score.bias is not None)
    if needs_head:
        generator = torch.Generator().manual_seed(derive_seed(seed, "score"))
        nn.init.normal_(head.weight, std=(score.in_features + 1) ** -0.5, generator=generator)
    else:
        head.load_state_dict(score.state_dict())
    model.score = head
    model.config.get_text_config().pad_token_id = pad_token_id  # a multimodal model reads this one
    trunk = model.base_model
    network = Critic(trunk, loader.probe(trunk, "reward model"), head)
    return loader.make_trainable(network, ModelWeights(model), fingerprint, "reward model")


def choose_pad_token(tokenizer: PreTrainedTokenizerBase, last_token: int) -> int | None:
    """Return an id for padding that differs from the token with which examples end.

    Stock transformers scores the last token that is not padding.
    """
    candidates = (tokenizer.pad_token_id, tokenizer.unk_token_id, *tokenizer.all_special_ids)
    return next((token for token in candidates if token not in (None, last_token)), None)
