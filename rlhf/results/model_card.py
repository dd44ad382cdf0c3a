"""The README.md of an export. It names no local path, address or secret, as it may be published."""

import re
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCardData

from rlhf.config.keys import flatten
from rlhf.models.loading import Pretrained
from rlhf.results.stored import StoredResult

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
        f"```python\n{example}\n```",
    ]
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
