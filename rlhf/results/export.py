"""Write a stored result as a folder that needs nothing of ours to be loaded, and check it."""

import json
import logging
import re
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import ModelCardData
from peft import LoraConfig
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from rlhf.config.keys import flatten
from rlhf.data.reading import Reading
from rlhf.data.template import uses_template
from rlhf.distributed.world import World
from rlhf.errors import RunError, UserError
from rlhf.models.export.exporter import CARD, Exporter
from rlhf.models.export.usage import Usage
from rlhf.models.loading.pretrained import Pretrained
from rlhf.models.loading.trained import Trained
from rlhf.models.precision import DTYPES, Precision
from rlhf.models.reward_model import stored_reading
from rlhf.models.weights import ModelWeights
from rlhf.results.hub import check_can_push, push_folder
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

_METHODS = {"sft": "SFT", "dpo": "DPO", "reward_model": "reward modelling"}
_COMMON_KEYS = ("optim.lr", "optim.schedule", "model.lora.rank", "run.seed")
_RL_KEYS = (
    "rollout.prompts",
    "rollout.samples",
    "rollout.max_new_tokens",
    "rollout.temperature",
    "kl.coef",
)
_PROMPT_KEYS = ("data.system_prompt", "data.template")


def model_card(
    result: StoredResult,
    source: Pretrained,
    name: str,
    is_adapter: bool,
    dtype_name: str,
    example: str,
    closeness: str,
) -> str:
    """Return the card of an export that will be loaded as `name`, by the code `example`."""
    stage = result.settings.stage
    stored = flatten(result.stored_config)
    method = _METHODS.get(stage, result.settings.algorithm.name)
    base = _hub_id(result.base_name)
    dataset = _hub_id(stored.get("data.path", ""))
    metadata = ModelCardData(
        base_model=base,
        datasets=dataset,
        library_name="peft" if is_adapter else "transformers",
        pipeline_tag=_pipeline_task(source),
        tags=["rlhf", method],
    )

    kind = "a LoRA adapter for" if is_adapter else "a fine-tune of"
    origin = _code(base) if base else "a local model"
    sections = [
        f"---\n{metadata.to_yaml()}\n---",
        f"# {_code(name)}",
        f"This is {kind} {origin}, after {result.step} steps of {_code(method)}. Its weights are "
        f"in {dtype_name}. {closeness} The base model's licence applies.",
    ]
    if verdict := result.verdict():
        lines = "\n".join(f"- {_code(line)}" for line in verdict)
        sections += ["## Against the model that it began from", lines]
    sections += ["## Use", f"```python\n{example}\n```"]
    stage_keys = _RL_KEYS if stage == "rl" else ("supervised.batch_size",)
    keys = (*_PROMPT_KEYS, *stage_keys, *_COMMON_KEYS)
    settings = {key: stored[key] for key in keys if stored.get(key) is not None}
    sections += ["## Training settings", _listing(settings)]
    if result.evaluation:
        scores = {metric: f"{value:.4g}" for metric, value in result.evaluation.items()}
        note = "Training logged these on held-out data at this step."
        sections += ["## Evaluation", note, _listing(scores)]
    return "\n\n".join(sections) + "\n"


def _pipeline_task(source: Pretrained) -> str:
    if source.is_classifier:
        return "text-classification"
    return "image-text-to-text" if source.is_multimodal else "text-generation"


def _hub_id(name: str) -> str | None:
    """Return the name if it has the form USER/NAME and is no local path."""
    has_form = re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) is not None
    return name if has_form and not Path(name).parent.exists() else None


def _listing(values: dict[str, Any]) -> str:
    return "\n".join(f"- {_code(name)}: {_code(str(value))}" for name, value in values.items())


def _code(text: str) -> str:
    """Return the text as a Markdown code span, which nothing in the text can end."""
    text = text.replace("\r", "\\r").replace("\n", "\\n")
    if "`" not in text:
        return f"`{text}`"
    fence = "`" * (max(map(len, re.findall("`+", text))) + 1)
    return f"{fence} {text} {fence}"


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
        if (precision := _full_weight_precision(result)).is_mixed:
            weights.round_as_used(precision.compute_dtype)
            for path, weight in model.named_parameters():
                weight.data = weights.rounded(path, torch.float32)
    for path, weight in model.named_parameters():
        if dtype == torch.float16 and weight.abs().max() > torch.finfo(dtype).max:
            raise UserError(f"The weight {path} is too large for float16. Choose another --dtype.")
    stop_ids = () if source.is_classifier else result.stop_ids(source, tokenizer)
    usage = Usage.of_run(result.settings, stop_ids)
    exporter = Exporter(weights, lora, source, tokenizer, World("cpu"), usage)
    exporter.write_into(folder, dtype)
    return _outputs(model, probe), exporter.example(folder, name)


def _full_weight_precision(result: StoredResult) -> Precision:
    """Return the run's precision, unless it trained an adapter, which rounding does not hide."""
    stored = flatten(result.stored_config)
    name = None if stored.get("model.lora.rank") else stored.get("model.precision")
    return Precision(torch.device("cpu"), DTYPES.get(name or "", torch.float32))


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
    format = "chat" if uses_template(tokenizer, result.settings.data) else "text"
    return choose_pad_token(tokenizer, stored_reading(source) or Reading(format))
