"""A frozen sequence classifier that scores text."""

import itertools
from dataclasses import replace

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from rlhf.data.reading import SEGMENT, Reading
from rlhf.distributed.parallelize import Parallelizer
from rlhf.errors import UserError
from rlhf.models.layouts.inputs import to_device
from rlhf.models.loading.pretrained import Pretrained
from rlhf.models.loading.sharded import ModelReader, apply_precision
from rlhf.models.longrope import score_as_sampled
from rlhf.models.precision import Precision
from rlhf.models.score_models import is_encoder
from rlhf.models.structure import transformer_layers

# A sequence is padded by at most this share of its batch's width.
_MAX_PADDING = 0.15


class RewardModel:
    """A classifier, loaded and placed on the ranks. Every rank must make one.

    Args:
        source: The checkpoint.
        label: The index of the label whose probability is the score, or None for the one logit.
        token_budget: The most tokens in a forward pass.
        reader: Loads the model.
        parallel: Places the model.
        precision: Says how it computes.
    """

    def __init__(
        self,
        source: Pretrained,
        label: int | None,
        token_budget: int,
        reader: ModelReader,
        parallel: Parallelizer,
        precision: Precision,
    ) -> None:
        self._label = label
        self._token_budget = token_budget
        self._parallel = parallel
        self._precision = precision
        self._pad_id = source.tokenizer().pad_token_id or 0
        self.model, self.fingerprint = reader.load(
            source, source.classifier_class, "sequence classifier", use_cache=False
        )
        self.model.requires_grad_(False)
        score_as_sampled(self.model)  # or a longer neighbour in the batch would change a score
        apply_precision(self.model, precision)
        parallel.place_frozen(self.model, transformer_layers(self.model))

    @torch.no_grad()
    def score(self, sequences: list[list[int]]) -> list[float]:
        """Score this rank's sequences. Every rank must call this."""
        batches = self._batch_by_length(sequences)
        filler_passes = self._parallel.passes_needed(len(batches)) - len(batches)
        with self._parallel.on_device(self.model), self._precision.autocast():
            outputs = [self._forward([sequences[row] for row in batch]) for batch in batches]
            for _ in range(filler_passes):
                self._forward([[0]])
        if not outputs:
            return []
        scores = dict(zip(itertools.chain(*batches), torch.cat(outputs).tolist(), strict=True))
        return [scores[row] for row in range(len(sequences))]

    def _batch_by_length(self, sequences: list[list[int]]) -> list[list[int]]:
        """Group the rows into batches of similar length, each with its longest row first."""
        batches: list[list[int]] = []
        width = 0
        for row in sorted(range(len(sequences)), key=lambda row: -len(sequences[row])):
            has_room = batches and (len(batches[-1]) + 1) * width <= self._token_budget
            is_similar = len(sequences[row]) >= (1 - _MAX_PADDING) * width
            if has_room and is_similar:
                batches[-1].append(row)
            else:
                batches.append([row])
                width = len(sequences[row])
        return batches

    def _forward(self, sequences: list[list[int]]) -> Tensor:
        """Return the scores (B,) of some sequences."""
        inputs = padded_inputs(sequences, self._choose_pad_id(sequences), self._precision.device)
        logits = self.model(**inputs).logits.float()
        if self._label is None:
            return logits[:, 0]
        is_multi_label = self.model.config.problem_type == "multi_label_classification"
        if is_multi_label or logits.shape[1] == 1:
            return logits.sigmoid()[:, self._label]
        return logits.softmax(-1)[:, self._label]

    def _choose_pad_id(self, sequences: list[list[int]]) -> int:
        if not hasattr(self.model, "score"):
            return self._pad_id
        # A causal model's head reads the last token that is not the pad id, which often is EOS too.
        last_tokens = {tokens[-1] for tokens in sequences}
        pad_id = next(token for token in itertools.count() if token not in last_tokens)
        self.model.config.get_text_config().pad_token_id = pad_id
        return pad_id


def padded_inputs(
    sequences: list[list[int]], pad_id: int, device: torch.device
) -> dict[str, Tensor]:
    """Return a classifier's arguments, (B, T) each, for the ids that `Reading.encode` gives."""
    width = max(map(len, sequences))
    ids = to_device([tokens + [pad_id] * (width - len(tokens)) for tokens in sequences], device)
    mask = [[1] * len(tokens) + [0] * (width - len(tokens)) for tokens in sequences]
    inputs = {"input_ids": ids % SEGMENT, "attention_mask": to_device(mask, device)}
    if max(map(max, sequences)) >= SEGMENT:
        inputs["token_type_ids"] = ids // SEGMENT
    return inputs


def scored_context(source: Pretrained, tokenizer: PreTrainedTokenizerBase) -> int:
    """Return the most tokens that a classifier can take. RoBERTa's config says two too many."""
    return int(min(source.context or tokenizer.model_max_length, tokenizer.model_max_length))


def stored_reading(source: Pretrained) -> Reading | None:
    """Return the format that a model was trained in, if it records one."""
    stored = getattr(source.config, "reward_format", None)
    if stored is None:
        return None
    try:
        reading = Reading(**stored)
    except TypeError:
        reading = None
    if reading is None or reading.format not in ("chat", "text", "pair"):
        raise UserError(
            f"The reward_format in the config of {source.name} is not one that this release "
            "writes. Remove it there, and set reward.format."
        )
    return reading


def reading_of(source: Pretrained, tokenizer: PreTrainedTokenizerBase, format: str) -> Reading:
    """Return how a trained model is to read, given `reward.format`."""
    stored = stored_reading(source)
    if format == "auto" and stored is not None:
        format = stored.format
    elif format == "auto" and tokenizer.chat_template:
        format = "chat"
    elif format == "auto":
        # An encoder with one output ranks answers to a question. One with labels classifies a text.
        format = "pair" if is_encoder(source.config) and source.config.num_labels == 1 else "text"
    if format == "chat" and not tokenizer.chat_template:
        raise UserError(
            f"reward.format=chat, but {source.name} has no chat template. Set it to text or pair."
        )
    return Reading(format) if stored is None else replace(stored, format=format)


def label_index(source: Pretrained, label: str | None) -> int | None:
    """Return the index that `reward.label` names, or None for a classifier with a single logit."""
    if not source.is_classifier:
        raise UserError(
            f"reward.model={source.name} is not a trained sequence classifier (it is "
            f"{source.config.architectures}), so its scores would come from a random head. "
            "Name a reward model."
        )
    names = source.config.id2label
    if label is None and len(names) == 1:
        return None
    for index, name in names.items():
        if label is not None and label.lower() in (name.lower(), str(index)):
            return int(index)
    raise UserError(
        f"reward.label={label}: set it to one of the labels of {source.name}: "
        f"{', '.join(names.values())}."
    )
