"""Make a language model or an encoder a reward model to train, and measure how good it is."""

from collections.abc import Hashable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from rlhf.config.schema import Config
from rlhf.core.collators import PaddedCollator
from rlhf.core.evaluator import mean_with_error
from rlhf.core.microbatches import MicrobatchRunner, episode_runner
from rlhf.data.episode import Episode
from rlhf.data.reading import Reading
from rlhf.data.schemas import Fields
from rlhf.errors import UserError
from rlhf.models.actor_critic import Critic, ValueHead
from rlhf.models.capabilities import Capabilities
from rlhf.models.layouts.microbatch import ModelOutputs
from rlhf.models.loading.loader import LoadedNetwork, ModelLoader
from rlhf.models.loading.policy_files import PolicyFiles
from rlhf.models.loading.pretrained import SCORE_HEADS, Pretrained
from rlhf.models.reward_model import padded_inputs, reading_of, stored_reading
from rlhf.models.score_models import encoder_head, is_encoder, single_score_head
from rlhf.models.weights import ModelWeights
from rlhf.utils.seeding import derive_seed

_CONFIDENCE_BINS = 5


def training_reading(
    config: Config, files: PolicyFiles, rows: list[Fields], for_training: bool
) -> Reading:
    """Return the format in which a run's pairs are read, given the first of them."""
    source, data, format = files.source, files.data, config.reward.format
    if format == "policy":
        raise UserError("stage=reward_model has no policy. Set reward.format=chat, text or pair.")
    stored = stored_reading(source)
    if stored is not None and not for_training:
        return reading_of(source, files.tokenizer, format)
    if stored is not None and format == "auto":
        format = stored.format
        data = stored.with_own_wording(data)
    encoder = is_encoder(source.config)
    if format == "pair" and not encoder:
        raise UserError(
            f"reward.format=pair is for encoders, and {source.name} is none. Choose text or chat."
        )
    reading = Reading.of_pairs(rows, data, files.tokenizer, format, encoder)
    # Whole texts are not reworded, and a text from the environment must not end up in an export.
    if all(row.has_text_pair for row in rows):
        return reading
    if data.template and "data.template" not in config.unresolved:
        template = data.template.replace(f"{{{data.prompt_column}}}", "{prompt}")
        reading = replace(reading, template=template)
    if "data.system_prompt" not in config.unresolved:
        reading = replace(reading, system_prompt=data.system_prompt)
    return reading


class EncoderBatch(NamedTuple):
    """A classifier's arguments. Each row has one score, so its `width` is 1."""

    arguments: dict[str, Tensor]
    width: int = 1


@dataclass(frozen=True)
class EncoderCollator(PaddedCollator):
    """Pads with a mask, since an encoder would see the padding after a text."""

    pad_id: int = 0

    def collate(self, samples: Sequence[Episode], rows: list[int]) -> Any:
        sequences = [samples[row].tokens[:-1] for row in rows] or [[self.pad_id]]
        return EncoderBatch(padded_inputs(sequences, self.pad_id, self.device))


class EncoderScorer(nn.Module):
    """An encoder's classifier, with its parts under the names that a `Critic` gives them."""

    capabilities = Capabilities(
        packing=False, chunked_head=False, decode_engine=False, padding=True
    )

    def __init__(self, classifier: PreTrainedModel) -> None:
        super().__init__()
        self.model = classifier.base_model
        self.value_head = encoder_head(classifier)
        self._classify = classifier.forward  # Each family pools its states in its own way.

    def forward(self, batch: EncoderBatch) -> ModelOutputs:
        """Return each row's score as its one value, (B, 1)."""
        return ModelOutputs(values=self._classify(**batch.arguments).logits.float())


def load_reward_model_to_train(
    loader: ModelLoader, source: Pretrained, reading: Reading, pad_id: int | None
) -> tuple[LoadedNetwork[Any], MicrobatchRunner[Episode]]:
    """A reward model keeps its head. Any other model gets one whose scores start at 0.

    Every rank must call this. The result's `weights` are those of a sequence classifier.
    """
    needs_head = not source.is_classifier
    changes: dict[str, Any] = {"pad_token_id": pad_id, "reward_format": asdict(reading)}
    if needs_head:
        changes["num_labels"] = 1
    model, fingerprint = loader.reader.load(
        source, source.classifier_class, "language or reward model", needs_head, **changes
    )
    network: Any
    if is_encoder(source.config):
        if needs_head:
            _start_head(model, derive_seed(loader.seed, "score"))
        network = EncoderScorer(model)
        runner = episode_runner([network.capabilities], loader)
        runner.collator = EncoderCollator(loader.token_budget, loader.world.device, pad_id or 0)
    else:
        score = single_score_head(model)
        if score is None:
            raise UserError(
                f"model.name={source.name} cannot be trained into a reward model, since "
                f"{type(model).__name__} has no head `score` with a single output. Name an "
                "encoder, or a causal model of another family."
            )
        model.score = ValueHead(score.in_features, bias=score.bias is not None)
        if not needs_head:
            model.score.load_state_dict(score.state_dict())
        model.config.get_text_config().pad_token_id = pad_id  # a multimodal model reads this one
        trunk = model.base_model
        network = Critic(trunk, loader.probe(trunk, "reward model"), model.score)
        runner = episode_runner([network.capabilities], loader)
    return loader.make_trainable(network, ModelWeights(model), fingerprint, "reward model"), runner


def _start_head(model: PreTrainedModel, seed: int) -> None:
    """Give an encoder's new layers the same weights on every rank, and its last one zeros."""
    generator = torch.Generator().manual_seed(seed)
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear) and f"{name}.".startswith(SCORE_HEADS):
            for weight in layer.parameters():
                nn.init.zeros_(weight)
            if layer.out_features > 1:
                nn.init.normal_(layer.weight, std=layer.in_features**-0.5, generator=generator)


def choose_pad_token(tokenizer: PreTrainedTokenizerBase, reading: Reading) -> int | None:
    """Return an id for padding that differs from the token with which examples end.

    Stock transformers scores the last token that is not padding.
    """
    reply = [{"role": "assistant", "content": "!"}]
    last_token = reading.encode(tokenizer, "?", reply, is_continuation=False)[-1]
    candidates = (tokenizer.pad_token_id, tokenizer.unk_token_id, *tokenizer.all_special_ids)
    return next((token for token in candidates if token not in (None, last_token)), None)


def reward_model_measures(
    gaps: list[float],
    wins: list[float],
    extra_tokens: list[int],
    prompts: Sequence[Hashable],
    prefix: str,
) -> dict[str, float]:
    """Set a model's verdicts on some pairs beside their lengths, and beside its own confidence.

    Args:
        gaps: The chosen response's score less the rejected one's.
        wins: 1 where that is positive, and 0.5 for a tie.
        extra_tokens: By how many tokens the chosen response is the longer.
    """
    gap, right, extra = np.array(gaps), np.array(wins), np.array(extra_tokens)
    longer_wins = (np.sign(extra) + 1) / 2
    by_length = longer_wins if longer_wins.mean() >= 0.5 else 1 - longer_wins
    metrics = {f"{prefix}longer_wins": float(longer_wins.mean())}
    metrics |= mean_with_error(f"{prefix}lead_over_length", (right - by_length).tolist(), prompts)
    # Which side of a pair comes first is arbitrary, so the differences are not centred.
    scale = np.linalg.norm(gap) * np.linalg.norm(extra)
    metrics[f"{prefix}length_correlation"] = float(gap @ extra / scale) if scale else 0.0

    confidence = 1 / (1 + np.exp(-np.abs(gap)))
    bins = np.minimum((2 * confidence - 1) * _CONFIDENCE_BINS, _CONFIDENCE_BINS - 1)
    misses = np.bincount(np.nan_to_num(bins).astype(int), weights=confidence - right)
    metrics[f"{prefix}confidence"] = float(confidence.mean())
    metrics[f"{prefix}calibration_error"] = float(np.abs(misses).sum() / len(gap))
    return metrics
