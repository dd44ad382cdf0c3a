"""Write a stored result as a folder that needs nothing of ours to be loaded."""

import json
import logging
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from rlhf.builders.reward_training import choose_pad_token
from rlhf.data.examples import ExampleEncoder
from rlhf.data.schemas import Fields
from rlhf.data.tables import Row
from rlhf.data.template import stop_ids
from rlhf.distributed.world import World
from rlhf.errors import UserError
from rlhf.models.export import Exporter, declare_stops
from rlhf.models.loading import Pretrained
from rlhf.models.quantization import QUANTIZATION_FILE
from rlhf.models.stored_adapter import ADAPTER_WEIGHTS
from rlhf.models.trained import Trained
from rlhf.results.hub import check_can_push, push_folder
from rlhf.results.model_card import model_card
from rlhf.results.stored import RECORD, StoredResult
from rlhf.utils.files import new_folder

logger = logging.getLogger(__name__)


def export_result(
    result: StoredResult, output: Path, merge: bool, dtype_name: str | None, repo: str | None
) -> None:
    """Write the model, its tokenizer and a model card to `output`.

    Args:
        result: The weights to write.
        output: A folder that is new or empty.
        merge: Whether a LoRA adapter is folded into its base.
        dtype_name: The dtype of the weights, or None for that of the base model.
        repo: A repository on the hub to upload the folder to, or None.
    """
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise UserError(f"{output} already holds something. Choose a new or empty folder.")
    source = result.open()
    as_adapter = _has_adapter_form(source) and not merge
    dtype = getattr(torch, dtype_name) if dtype_name else _base_dtype(result)
    if repo is not None:
        if as_adapter and Path(source.base).exists():
            raise UserError(
                f"The adapter's base, {source.base}, is a local folder, so nobody could load it "
                "from the hub. Add --merge, or export a checkpoint with a hub id as --base."
            )
        check_can_push(repo)

    tokenizer = source.tokenizer()
    with new_folder(output.resolve()) as folder:
        if as_adapter:
            _write_adapter(folder, source, tokenizer, dtype, result)
        else:
            _write_model(folder, source, tokenizer, dtype, result)
        source.save_processor(folder, tokenizer)
        (folder / RECORD).write_text(json.dumps(result.record(), indent=1), "utf-8")
        card = model_card(result, source, repo or output.resolve().name, as_adapter, dtype)
        (folder / "README.md").write_text(card, "utf-8")

    kind = "adapter" if as_adapter else "model"
    logger.info("Wrote the %s to %s, in %s.", kind, output, str(dtype).removeprefix("torch."))
    if dtype != torch.float32:
        logger.info(
            "Training kept its weights in float32, and rounding can undo small updates. Score "
            "the export with rlhf evaluate, or keep them exact with --dtype float32."
        )
    if repo is not None:
        logger.info("Pushed it to %s", push_folder(output, repo, result.step))


def _has_adapter_form(source: Pretrained) -> bool:
    if isinstance(source, Trained):
        return source.has_adapter_form
    return source.is_adapter


def _base_dtype(result: StoredResult) -> torch.dtype:
    config = result.open_base().config
    return config.dtype or config.get_text_config().dtype or torch.float32


def _write_model(
    folder: Path,
    source: Pretrained,
    tokenizer: PreTrainedTokenizerBase,
    dtype: torch.dtype,
    result: StoredResult,
) -> None:
    if source.is_classifier:
        tokenizer.pad_token_id = _reward_model_pad_token(source, tokenizer, result)
        model, _ = source.load(
            source.classifier_class, "reward model", pad_token_id=tokenizer.pad_token_id
        )
    else:
        model, _ = source.load(source.policy_class, "causal language model")
    # transformers loads these parts in float32 whatever the dtype, so they lose nothing here.
    exact_parts = tuple(model._keep_in_fp32_modules_strict or ())
    for name, weight in model.named_parameters():
        if not any(part in name for part in exact_parts):
            weight.data = _rounded(name, weight.data, dtype)
    model.save_pretrained(folder)
    if not source.is_classifier:
        declare_stops(folder, model.generation_config, _stop_ids(source, tokenizer, result))


def _write_adapter(
    folder: Path,
    source: Pretrained,
    tokenizer: PreTrainedTokenizerBase,
    dtype: torch.dtype,
    result: StoredResult,
) -> None:
    if isinstance(source, Trained):
        weights, lora = source.load_with_adapter()
        exporter = Exporter(weights, lora, source.start, tokenizer, World())
        exporter.write_adapter(folder)
        generation = weights.new_skeleton().generation_config
        declare_stops(folder, generation, _stop_ids(source, tokenizer, result))
        tensors = load_file(folder / ADAPTER_WEIGHTS)
    else:
        for name in ("adapter_config.json", "generation_config.json", QUANTIZATION_FILE):
            for file in Path(source.name).glob(name):
                shutil.copyfile(file, folder / name)
        tensors = load_file(Path(source.name, ADAPTER_WEIGHTS))
    rounded = {name: _rounded(name, weight, dtype).clone() for name, weight in tensors.items()}
    save_file(rounded, folder / ADAPTER_WEIGHTS, metadata={"format": "pt"})


def _stop_ids(
    source: Pretrained, tokenizer: PreTrainedTokenizerBase, result: StoredResult
) -> frozenset[int]:
    return stop_ids(tokenizer, result.settings.data, source.eos_ids(tokenizer))


def _rounded(name: str, weight: Tensor, dtype: torch.dtype) -> Tensor:
    rounded = weight.to(dtype)
    if not rounded.isfinite().all():
        raise UserError(f"The weight {name} is too large for {dtype}. Choose another --dtype.")
    return rounded


def _reward_model_pad_token(
    source: Pretrained, tokenizer: PreTrainedTokenizerBase, result: StoredResult
) -> int | None:
    """Choose the padding as training does, from the token with which every example ends."""
    data = result.settings.data
    pair = Row({"prompt": "?", "chosen": " yes", "rejected": " no no"}, "A trial pair")
    encoder = ExampleEncoder(tokenizer, source.eos_ids(tokenizer))
    (example,) = encoder.scored_pairs([Fields(pair, data)], data)
    return choose_pad_token(tokenizer, example.responses[0].tokens[-2])
