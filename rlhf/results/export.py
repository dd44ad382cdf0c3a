"""Write a stored result as a folder that needs nothing of ours to be loaded, and check it."""

import json
import logging
from dataclasses import replace
from pathlib import Path

import torch
from peft import LoraConfig
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from rlhf.data.examples import ExampleEncoder
from rlhf.data.schemas import Fields
from rlhf.data.tables import Row
from rlhf.distributed.world import World
from rlhf.errors import RunError, UserError
from rlhf.models.export import CARD, Exporter
from rlhf.models.loading import Pretrained
from rlhf.models.trained import Trained
from rlhf.models.usage import Usage
from rlhf.models.weights import ModelWeights
from rlhf.results.hub import check_can_push, push_folder
from rlhf.results.model_card import model_card
from rlhf.results.stored import RECORD, StoredResult
from rlhf.supervised.reward_model import choose_pad_token
from rlhf.utils.files import check_output_folder, new_folder

logger = logging.getLogger(__name__)

# In float32, only the order in which an adapter is summed can set an export apart.
_TOLERANCE = 1e-3
_PROBE = (
    "A train leaves at 9:40 and takes 85 minutes. When does it arrive? It arrives at 11:05.",
    "def mean(values):\n    return sum(values) / len(values)  # an empty list has no mean",
    "Thank you for asking. I am not sure, but here is what I would try first, and why.",
)


def export_result(
    result: StoredResult, output: Path, merge: bool, dtype_name: str, repo: str | None
) -> None:
    """Write the model, its tokenizer and a model card to `output`.

    Args:
        result: The weights to write.
        output: A folder that is new or empty.
        merge: Whether a LoRA adapter is folded into its base.
        dtype_name: The dtype of the weights.
        repo: A repository on the hub to upload the folder to, or None.
    """
    check_output_folder(output)
    source = result.open()
    has_adapter = source.has_adapter_form if isinstance(source, Trained) else source.is_adapter
    as_adapter = has_adapter and not merge
    if repo is not None:
        if as_adapter and Path(source.base).exists():
            raise UserError(
                f"The adapter's base, {source.base}, is a local folder, so nobody could load it "
                "from the hub. Add --merge, or export a checkpoint with a hub id as --base."
            )
        check_can_push(repo)

    dtype = getattr(torch, dtype_name)
    name = repo or output.resolve().name
    tokenizer = source.tokenizer()
    if source.is_classifier:
        tokenizer.pad_token_id = _reward_model_pad_token(source, tokenizer, result)
    probe = _probe_tokens(tokenizer, source.context)
    with new_folder(output) as folder:
        trained, example = _write(folder, name, result, source, tokenizer, as_adapter, dtype, probe)
        closeness = _compare(folder, result, trained, dtype, probe)
        card = model_card(result, source, name, as_adapter, dtype_name, example, closeness)
        (folder / CARD).write_text(card, "utf-8")
        files = [str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file()]
        files = sorted([*files, RECORD])
        (folder / RECORD).write_text(json.dumps(result.record(files), indent=1), "utf-8")

    kind = "adapter" if as_adapter else "model"
    logger.info("Wrote the %s to %s, in %s. %s", kind, output, dtype_name, closeness)
    if repo is not None:
        logger.info("Pushed it to %s", push_folder(output, files, repo, result.step))


def _write(
    folder: Path,
    name: str,
    result: StoredResult,
    source: Pretrained,
    tokenizer: PreTrainedTokenizerBase,
    as_adapter: bool,
    dtype: torch.dtype,
    probe: list[list[int]],
) -> tuple[Tensor, str]:
    """Write the model. Return what the trained weights give on the probe, and the card's code."""
    lora: LoraConfig | None = None
    if as_adapter:
        model, weights, lora = source.load_with_adapter()
        source = source.beneath_adapter()
    else:
        model = _load(source, tokenizer.pad_token_id)
        weights = ModelWeights(model)
    for path, weight in model.named_parameters():
        if dtype == torch.float16 and weight.abs().max() > torch.finfo(dtype).max:
            raise UserError(f"The weight {path} is too large for float16. Choose another --dtype.")
    stop_ids = () if source.is_classifier else result.stop_ids(source, tokenizer)
    usage = Usage.of_run(result.settings, stop_ids)
    exporter = Exporter(weights, lora, source, tokenizer, World(), usage)
    exporter.write_into(folder, dtype)
    return _outputs(model, probe), exporter.example(folder, name)


def _compare(
    folder: Path, result: StoredResult, trained: Tensor, dtype: torch.dtype, probe: list[list[int]]
) -> str:
    """Load what was written, and say how close it is to the `trained` outputs."""
    export = Pretrained(str(folder), "the export", result.trust_remote_code)
    exported = _outputs(_load(export), probe)
    gap = (exported - trained).abs().max().item()
    noun = "scores" if export.is_classifier else "log-probabilities"
    closeness = f"On a probe, its {noun} are within {gap:.1g} of the trained model's."
    if dtype == torch.float32:
        if not gap <= _TOLERANCE:  # a NaN fails this comparison too
            raise RunError(
                f"Loaded again, the export's {noun} are up to {gap:.2g} from the trained model's, "
                "so it was not kept. The run is unchanged, and can be named as model.name."
            )
        return closeness
    if export.is_classifier:
        return closeness  # Its base had no scores that training could change.
    try:
        start = _outputs(_load(result.open_base()), probe)
    except UserError as error:
        logger.warning("How much of the update is kept is unknown without the base. %s", error)
        return closeness
    if start.shape != trained.shape or start.equal(trained):
        return closeness
    change = (trained - start).double()
    share = ((exported - start).double() @ change / (change @ change)).item()
    return f"{closeness} The rounding keeps {share:.0%} of the change that training made to them."


def _load(source: Pretrained, pad_token_id: int | None = None) -> PreTrainedModel:
    if not source.is_classifier:
        return source.load(source.policy_class, "causal language model").model
    model = source.load(source.classifier_class, "reward model").model
    if pad_token_id is not None:
        model.config.pad_token_id = model.config.get_text_config().pad_token_id = pad_token_id
    return model


def _probe_tokens(tokenizer: PreTrainedTokenizerBase, context: int | None) -> list[list[int]]:
    """Return a few texts, and random tokens in case the vocabulary has no words for them."""
    generator = torch.Generator().manual_seed(0)
    random = torch.randint(tokenizer.vocab_size, (32,), generator=generator).tolist()
    special = set(tokenizer.all_special_ids)
    rows = [*tokenizer(list(_PROBE))["input_ids"], [i for i in random if i not in special]]
    return [row[: min(context or 32, 32)] for row in rows if row]


@torch.no_grad()
def _outputs(model: PreTrainedModel, probe: list[list[int]]) -> Tensor:
    """Return the score of each row, or all its log-probabilities, end to end."""
    outputs = [model(input_ids=torch.tensor([row])).logits.float() for row in probe]
    return torch.cat([(x.log_softmax(-1) if x.ndim == 3 else x).flatten() for x in outputs])


def _reward_model_pad_token(
    source: Pretrained, tokenizer: PreTrainedTokenizerBase, result: StoredResult
) -> int | None:
    """Choose the padding as training does, from the token with which every example ends."""
    data = replace(result.settings.data, template=None, prompt_column="prompt")
    pair = Row({"prompt": "?", "chosen": " yes", "rejected": " no no"}, "A trial pair")
    encoder = ExampleEncoder(tokenizer, source.eos_ids(tokenizer))
    (example,) = encoder.scored_pairs([Fields(pair, data)], data)
    return choose_pad_token(tokenizer, example.responses[0].tokens[-2])
