"""A multimodal checkpoint's processor, which turns images into pixel values and tokens."""

import copy
import json
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import transformers
from transformers import PretrainedConfig, PreTrainedTokenizerBase, ProcessorMixin
from transformers.utils import cached_file

from rlhf.errors import UserError, first_line, suggest
from rlhf.utils.versions import require_transformers

_PROCESSOR_CONFIG = "processor_config.json"
_IMAGE_CONFIG = "preprocessor_config.json"
_VIDEO_CONFIG = "video_preprocessor_config.json"
PROCESSOR_CONFIGS = (_PROCESSOR_CONFIG, _IMAGE_CONFIG, _VIDEO_CONFIG)
_NO_VIDEOS = "none"  # stands in for a video processor, which would need torchvision


@dataclass(frozen=True)
class ProcessorFiles:
    """The processor that a checkpoint holds. Only `load` needs Pillow.

    Attributes:
        name: The hub id or folder.
        config: The model's config.
        hub_options: How transformers is to look `name` up.
        changes: The settings of `model.processor_kwargs`.
    """

    name: str
    config: PretrainedConfig
    hub_options: dict[str, Any]
    changes: dict[str, Any] = field(default_factory=dict)

    def chat_template(self, tokenizer: PreTrainedTokenizerBase) -> Any:
        """Return the template that prompts the model as its processor does, or else None."""
        template = self._settings().get("chat_template")
        if not isinstance(template, str):
            return template or tokenizer.chat_template
        # A processor adds the BOS that a template leaves out, and a tokenizer does not.
        adds_bos = tokenizer("")["input_ids"][:1] == [tokenizer.bos_token_id]
        if adds_bos and "bos_token" not in template and tokenizer.bos_token not in template:
            return "{{ bos_token }}" + template
        return template

    def load(self, tokenizer: PreTrainedTokenizerBase) -> ProcessorMixin:
        """Load the processor, with a copy of the tokenizer and without its part for videos."""
        # Older models cannot be handed an image's features in place of its pixels.
        require_transformers("5.18", "A row with an image")
        try:
            processor_class = self._processor_class()
            parts = {"tokenizer": copy.deepcopy(tokenizer)}
            if "video_processor" in processor_class.get_attributes():
                parts["video_processor"] = _NO_VIDEOS
                processor_class = _accepting_no_videos(processor_class)
            processor = processor_class.from_pretrained(
                self.name, **parts, **self.hub_options, **self.changes
            )
        except (AttributeError, ImportError, KeyError, OSError, TypeError, ValueError) as error:
            raise UserError(
                f"Cannot load the image processor of {self.name}: {first_line(error)}\n"
                "Save the model's processor beside its weights, and check model.processor_kwargs."
            ) from error
        self._check_changes(processor)
        return processor

    def save(self, folder: Path, tokenizer: PreTrainedTokenizerBase) -> None:
        """Write the processor's settings. Its chat template is saved with the tokenizer."""
        for file in PROCESSOR_CONFIGS:
            path = cached_file(
                self.name, file, _raise_exceptions_for_missing_entries=False, **self.hub_options
            )
            if path is not None:
                shutil.copyfile(path, folder / file)
        if not self.changes:
            return
        processor = self.load(tokenizer)
        vars(processor).pop("video_processor", None)
        settings = self._settings() | processor.to_dict()
        settings.pop("chat_template", None)
        (folder / _PROCESSOR_CONFIG).write_text(json.dumps(settings, indent=2))
        processor.image_processor.save_pretrained(folder)

    def _settings(self) -> dict[str, Any]:
        settings, _ = ProcessorMixin.get_processor_dict(self.name, **self.hub_options)
        return settings

    def _processor_class(self) -> Any:
        if class_name := self._settings().get("processor_class"):
            return getattr(transformers, class_name)
        return transformers.PROCESSOR_MAPPING[type(self.config)]

    def _check_changes(self, processor: ProcessorMixin) -> None:
        """Refuse a setting that transformers would pass over in silence."""
        known = {*vars(processor), *processor.image_processor.valid_kwargs.__annotations__}
        for name in self.changes:
            if name not in known:
                raise UserError(
                    f"model.processor_kwargs: the processor of {self.name} has no setting "
                    f"{name}.{suggest(name, known)}"
                )


def _accepting_no_videos(processor_class: Any) -> Any:
    def check_class(self: ProcessorMixin, name: str, part: Any) -> None:
        if name != "video_processor":
            processor_class.check_argument_for_proper_class(self, name, part)

    methods = {"check_argument_for_proper_class": check_class}
    return type(processor_class.__name__, (processor_class,), methods)
