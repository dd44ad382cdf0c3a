"""How a run prompted and decoded its model, and the code with which a reader does the same."""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from transformers import (
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    GenerationConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from rlhf.config.schema import Config
from rlhf.config.secrets import stored_form
from rlhf.data.reading import Reading
from rlhf.models.adapters.quantization import QUANTIZATION_FILE
from rlhf.models.score_models import writes_text
from rlhf.models.structure import is_multimodal

GENERATION_CONFIG = "generation_config.json"
# These settings of a base model have no say in which token comes next.
_NEUTRAL_SETTINGS = (
    "bos_token_id",
    "pad_token_id",
    "max_length",
    "max_new_tokens",
    "cache_implementation",
)


@dataclass(frozen=True)
class Usage:
    """How responses were made in evaluation.

    Attributes:
        stop_ids: The tokens that end a response, beside those that the model declares.
        stop_strings: The strings that end one.
        temperature: 0 decodes greedily, and `top_p` and `top_k` then do not apply.
        template: The text that goes around a prompt, with `{prompt}` in its place.
        chat: Whether prompts go through the tokenizer's chat template, if it has one.
        chat_options: The chat template's arguments.
    """

    stop_ids: Collection[int] = ()
    stop_strings: Sequence[str] = ()
    max_new_tokens: int = 256
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int | None = None
    template: str | None = None
    system_prompt: str | None = None
    chat: bool = True
    chat_options: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of_run(cls, config: Config, stop_ids: Collection[int]) -> "Usage":
        """Return a run's settings. A text from the environment stays as it was written."""
        data = config.data
        template = config.unresolved.get("data.template", data.template)
        return cls(
            stop_ids=stop_ids,
            stop_strings=config.rollout.stop,
            max_new_tokens=config.eval.max_new_tokens or config.rollout.max_new_tokens,
            temperature=config.eval.temperature,
            top_p=config.eval.top_p,
            top_k=config.eval.top_k,
            template=template and template.replace(f"{{{data.prompt_column}}}", "{prompt}"),
            system_prompt=config.unresolved.get("data.system_prompt", data.system_prompt),
            chat=data.chat is not False,
            chat_options=stored_form(config)["data"]["chat_template_kwargs"],
        )

    def write_generation_config(self, folder: Path, base: GenerationConfig) -> None:
        """Make stock `generate` choose tokens, and stop, as the run did.

        The length and the stop strings are left to the card's code: vLLM would take the one as a
        cap on every request, and `generate` refuses the others unless it is given a tokenizer.
        """
        settings = {name: getattr(base, name, None) for name in _NEUTRAL_SETTINGS}
        declared = base.eos_token_id
        if not isinstance(declared, list):
            declared = [] if declared is None else [declared]
        settings["eos_token_id"] = declared + sorted(set(self.stop_ids) - set(declared)) or None
        settings["do_sample"] = self.temperature > 0
        if self.temperature > 0:
            # Without a top_k, transformers would take 50.
            settings.update(temperature=self.temperature, top_p=self.top_p, top_k=self.top_k or 0)
        stated = {name: value for name, value in settings.items() if value is not None}
        (folder / GENERATION_CONFIG).write_text(json.dumps(stated, indent=2) + "\n")

    def example(
        self, folder: Path, name: str, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase
    ) -> str:
        """Return a program that loads the export in `folder` as `name`, and uses it on `question`.

        Every text enters it through `repr`, so none can end its string or its line.
        """
        lines = [f"name = {name!r}", 'question = "Your prompt"']
        trust = ", trust_remote_code=True" if model.is_remote_code() else ""
        imports = ["import torch", "import transformers"]
        lines += ["", f"tokenizer = transformers.AutoTokenizer.from_pretrained(name{trust})"]
        multimodal = is_multimodal(model.config)
        auto_class = "AutoModelForImageTextToText" if multimodal else "AutoModelForCausalLM"

        is_scorer = not writes_text(model)
        has_bias = "score.bias" in model.state_dict()
        has_stock_class = type(model.config) in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
        # transformers has no classifier for some families, and drops the bias of a head.
        applies_head = is_scorer and (has_bias or not has_stock_class)
        is_adapter = (folder / "adapter_config.json").exists()
        if is_adapter:
            imports.insert(0, "import peft")
            lines.append("adapter = peft.PeftConfig.from_pretrained(name)")
            options = f"revision=adapter.revision, dtype=torch.float32{trust}"
            if (folder / QUANTIZATION_FILE).exists():
                imports.insert(0, "import json")
                lines += [
                    f"path = transformers.utils.cached_file(name, {QUANTIZATION_FILE!r})",
                    "with open(path) as file:",
                    "    rounding = transformers.BitsAndBytesConfig.from_dict(json.load(file))",
                ]
                options += ", quantization_config=rounding"
            lines += [
                f"base = transformers.{auto_class}.from_pretrained(",
                f"    adapter.base_model_name_or_path, {options}",
                ")",
                "base.generation_config = transformers.GenerationConfig.from_pretrained(name)",
                "model = peft.PeftModel.from_pretrained(base, name)",
            ]
        else:
            if is_scorer and not applies_head:
                auto_class = "AutoModelForSequenceClassification"
            load = f'transformers.{auto_class}.from_pretrained(name, dtype="auto"{trust})'
            lines.append(f"model = {load}" + (".base_model" if applies_head else ""))

        stored = getattr(model.config, "reward_format", None) if is_scorer else None
        reading = Reading(**stored) if stored else None
        lines += ["", *self._encoding_lines(tokenizer, is_scorer, reading)]
        if applies_head:
            imports.insert(0, "import safetensors")
            lines += _head_lines(folder, has_bias)
        elif is_scorer:
            inputs = "**pair" if reading and reading.format == "pair" else "tokens"
            lines += ["with torch.no_grad():", f"    score = model({inputs}).logits[0, 0].item()"]
        else:
            options = f"max_new_tokens={self.max_new_tokens}"
            if is_adapter:  # Whoever loads the base in another way gets the base's stop tokens.
                stop_ids = GenerationConfig.from_pretrained(folder).eos_token_id
                options += f", eos_token_id={stop_ids!r}"
            if self.stop_strings:
                options += f", stop_strings={list(self.stop_strings)!r}, tokenizer=tokenizer"
            lines += [
                "output = model.generate(",
                f"    input_ids=tokens, attention_mask=torch.ones_like(tokens), {options}",
                ")",
                "new_tokens = output[0, tokens.shape[1] :]",
                "response = tokenizer.decode(new_tokens, skip_special_tokens=True)",
            ]
        lines.append("print(score)" if is_scorer else "print(response)")
        return "\n".join([*imports, "", *lines])

    def _encoding_lines(
        self, tokenizer: PreTrainedTokenizerBase, is_scorer: bool, reading: Reading | None
    ) -> list[str]:
        """Return the code that turns `question`, and for a reward model a reply, into `tokens`."""
        lines = ['response = "A response to score"'] if is_scorer else []
        template = self.template or (reading and reading.template)
        system_prompt = self.system_prompt or (reading and reading.system_prompt)
        if template is None:
            lines.append("prompt = question")
        else:
            lines.append(f'prompt = {template!r}.replace("{{prompt}}", question)')
        if reading and reading.format == "pair":
            call = 'tokenizer([prompt], [response], return_tensors="pt")'
            return [*lines, f"pair = {call}.to(model.device)"]
        if reading.format == "chat" if reading else self.chat and tokenizer.chat_template:
            messages = ['{"role": "user", "content": prompt}']
            if system_prompt:
                messages.insert(0, f'{{"role": "system", "content": {system_prompt!r}}}')
            if is_scorer:
                messages.append('{"role": "assistant", "content": response}')
            options = "tokenize=False" + ("" if is_scorer else ", add_generation_prompt=True")
            if self.chat_options and not is_scorer:
                options += f", **{self.chat_options!r}"
            lines += ["messages = [", *(f"    {message}," for message in messages), "]"]
            lines.append(f"text = tokenizer.apply_chat_template(messages, {options})")
            arguments = "text, add_special_tokens=False"
        elif reading and reading.is_transcript:
            arguments = rf'"\n\nHuman: " + prompt + "\n\nAssistant:" + {reading.lead!r} + response'
        else:
            arguments = "prompt + response" if is_scorer else "prompt"
        tokenize = f'tokenizer({arguments}, return_tensors="pt")'
        return [*lines, f"tokens = {tokenize}.input_ids.to(model.device)"]


def _head_lines(folder: Path, has_bias: bool) -> list[str]:
    """Return the code that applies a score head to the last state of the trunk."""
    file = "model.safetensors"
    if not (folder / file).exists():
        index = json.loads((folder / f"{file}.index.json").read_bytes())
        file = index["weight_map"]["score.weight"]
    bias = ' + weights.get_tensor("score.bias")' if has_bias else ""
    return [
        f"file = transformers.utils.cached_file(name, {file!r})",
        'with safetensors.safe_open(file, "pt") as weights, torch.no_grad():',
        "    state = model(input_ids=tokens).last_hidden_state[0, -1].cpu()",
        f'    score = (weights.get_tensor("score.weight") @ state{bias}).item()',
    ]
