"""A sequence classifier that scores text through its own tokenizer and template."""

import itertools

import torch
from transformers import AutoModelForSequenceClassification

from rlhf.distributed.world import World
from rlhf.errors import UserError
from rlhf.models.loading import Pretrained, suit_to_device, transformer_layers

# A row is padded by at most this share of the batch's width.
_MAX_PADDING = 0.15


class RewardModel:
    def __init__(
        self, source: Pretrained, label: int | None, token_budget: int, world: World
    ) -> None:
        self._label = label
        self._budget, self._world = token_budget, world
        self.tokenizer = source.tokenizer()
        self.context = min(
            source.context or self.tokenizer.model_max_length, self.tokenizer.model_max_length
        )
        self.model = source.load(
            AutoModelForSequenceClassification, "sequence classifier"
        ).requires_grad_(False)
        self.fingerprint = source.fingerprint
        self.model.config.use_cache = False
        # Such a head reads the last token that is not the pad id, which often is EOS too.
        self._pools_by_pad_id = hasattr(self.model, "score")
        suit_to_device(self.model, world)
        world.place_frozen(self.model, transformer_layers(self.model))

    @torch.no_grad()
    def score(self, sequences: list[list[int]]) -> list[float]:
        """Collective: the label's probability, or the single logit, of each of this rank's sequences."""
        batches = self._by_length(sequences)
        passes = max(self._world.gather(len(batches))) if self._world.sharded else len(batches)
        with self._world.resident(self.model), self._world.autocast():
            scores = [self._forward([sequences[row] for row in batch]) for batch in batches]
            for _ in range(
                passes - len(batches)
            ):  # a sharded model runs only if every rank runs it
                self._forward([[0]])
        by_row = dict(
            zip(
                itertools.chain(*batches), torch.cat(scores).tolist() if scores else [], strict=True
            )
        )
        return [by_row[row] for row in range(len(sequences))]

    def _by_length(self, sequences: list[list[int]]) -> list[list[int]]:
        batches: list[list[int]] = []
        width = 0
        for row in sorted(range(len(sequences)), key=lambda row: -len(sequences[row])):
            fits = batches and (len(batches[-1]) + 1) * width <= self._budget
            if not fits or len(sequences[row]) < (1 - _MAX_PADDING) * width:
                batches.append([])
                width = len(sequences[row])
            batches[-1].append(row)
        return batches

    def _forward(self, sequences: list[list[int]]) -> torch.Tensor:
        pad = self.tokenizer.pad_token_id or 0
        if self._pools_by_pad_id:
            last_tokens = {sequence[-1] for sequence in sequences}
            pad = self.model.config.get_text_config().pad_token_id = next(
                token for token in itertools.count() if token not in last_tokens
            )
        width = len(sequences[0])
        tokens = torch.tensor(
            [sequence + [pad] * (width - len(sequence)) for sequence in sequences]
        )
        mask = torch.arange(width) < torch.tensor([[len(sequence)] for sequence in sequences])
        device = self._world.device
        logits = self.model(
            input_ids=tokens.to(device), attention_mask=mask.long().to(device)
        ).logits.float()
        if self._label is None:
            return logits[:, 0]
        independent = (
            logits.shape[1] == 1 or self.model.config.problem_type == "multi_label_classification"
        )
        return (logits.sigmoid() if independent else logits.softmax(-1))[:, self._label]


def label_index(source: Pretrained, label: str | None) -> int | None:
    if not source.is_classifier:
        raise UserError(
            f"reward.model={source.name} is not a trained sequence classifier (it is {source.config.architectures}), "
            "so its scores would come from a random head. Name a reward model."
        )
    names = source.config.id2label
    if label is None and len(names) == 1:
        return None
    for index, name in names.items():
        if label is not None and label.lower() in (name.lower(), str(index)):
            return int(index)
    raise UserError(
        f"reward.label={label}: set it to one of the labels of {source.name}: {', '.join(names.values())}."
    )
