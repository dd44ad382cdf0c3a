"""A frozen sequence classifier that scores text."""

import itertools

import torch
from torch import Tensor

from rlhf.distributed.parallelize import Parallelizer
from rlhf.errors import UserError
from rlhf.models.layouts.inputs import to_device
from rlhf.models.loading.pretrained import Pretrained
from rlhf.models.loading.sharded import ModelReader, apply_precision
from rlhf.models.longrope import score_as_sampled
from rlhf.models.precision import Precision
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

    Attributes:
        tokenizer: The classifier's own tokenizer.
        context: The most tokens that it can take.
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
        self.tokenizer = source.tokenizer()
        tokenizer_limit = self.tokenizer.model_max_length
        self.context = min(source.context or tokenizer_limit, tokenizer_limit)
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
        """Return the scores (B,) of sequences whose first is the longest."""
        pad_id = self._choose_pad_id(sequences)
        width = len(sequences[0])
        input_ids = [tokens + [pad_id] * (width - len(tokens)) for tokens in sequences]
        mask = [[1] * len(tokens) + [0] * (width - len(tokens)) for tokens in sequences]
        device = self._precision.device
        output = self.model(
            input_ids=to_device(input_ids, device), attention_mask=to_device(mask, device)
        )
        logits = output.logits.float()
        if self._label is None:
            return logits[:, 0]
        is_multi_label = self.model.config.problem_type == "multi_label_classification"
        if is_multi_label or logits.shape[1] == 1:
            return logits.sigmoid()[:, self._label]
        return logits.softmax(-1)[:, self._label]

    def _choose_pad_id(self, sequences: list[list[int]]) -> int:
        if not hasattr(self.model, "score"):
            return self.tokenizer.pad_token_id or 0
        # A causal model's head reads the last token that is not the pad id, which often is EOS too.
        last_tokens = {tokens[-1] for tokens in sequences}
        pad_id = next(token for token in itertools.count() if token not in last_tokens)
        self.model.config.get_text_config().pad_token_id = pad_id
        return pad_id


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
