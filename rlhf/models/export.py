"""Write the trained model so that stock transformers, or peft, loads it."""

import copy
from collections.abc import Callable, Collection
from pathlib import Path

import torch
from peft import LoraConfig
from safetensors.torch import save_file
from torch import Tensor
from transformers import GenerationConfig, PreTrainedTokenizerBase

from rlhf.distributed.folders import discarding_on_failure, make_partial_folder
from rlhf.distributed.world import World
from rlhf.models.loading import Pretrained
from rlhf.models.model_files import ModelFiles
from rlhf.models.quantization import QUANTIZATION_FILE
from rlhf.models.stored_adapter import ADAPTER_WEIGHTS
from rlhf.models.trained import is_stored_whole
from rlhf.models.weights import ModelWeights
from rlhf.utils.files import partial_name, publish, writing


class Exporter:
    """Writes a model's current weights as a whole model, or as an adapter.

    Attributes:
        writes_adapter: True for a LoRA run, unless it began from an adapter or a checkpoint. Then
            no saved model lies beneath ours, and the merged model is written.
        stop_ids: The tokens at which the run's responses end. The export declares them all as EOS.
    """

    def __init__(
        self,
        weights: ModelWeights,
        lora: LoraConfig | None,
        source: Pretrained,
        tokenizer: PreTrainedTokenizerBase,
        world: World,
        stop_ids: Collection[int] = (),
    ) -> None:
        self.writes_adapter = lora is not None and is_stored_whole(source)
        self.stop_ids = stop_ids
        self._weights = weights
        self._lora = lora
        self._source = source
        self._base_name = source.name
        self._tokenizer = tokenizer
        self._world = world

    def export(self, path: Path) -> None:
        """Write the model and its tokenizer to a new folder. Every rank must call this."""

        def add_tokenizer(folder: Path) -> None:
            self._source.save_processor(folder, self._tokenizer)
            if self.stop_ids:
                generation = self._weights.new_skeleton().generation_config
                declare_stops(folder, generation, self.stop_ids)

        self._write(path, torch.float32, add_tokenizer)

    def export_weights(self, path: Path, dtype: torch.dtype) -> None:
        """Write only the weights and their config. An adapter stays in float32."""
        self._write(path, dtype, lambda folder: None)

    def write_adapter(self, folder: Path) -> None:
        """Write the adapter and its config into a folder. Every rank must call this."""
        tensors = {}
        for name, weight in self._weights.adapter():
            if self._world.is_main:
                tensors[name] = weight.cpu().float().contiguous()

        def save() -> None:
            with writing(folder):
                self._save_adapter(folder, tensors)

        self._world.on_main(save)

    def _write(self, path: Path, dtype: torch.dtype, add_files: Callable[[Path], None]) -> None:
        folder = partial_name(path)
        is_shared = make_partial_folder(path, self._world)

        def finish() -> None:
            with writing(path):
                add_files(folder)
                publish(path)

        with discarding_on_failure(path, self._world):
            if self.writes_adapter:
                self.write_adapter(folder)
            else:
                ModelFiles(self._weights, dtype).write(folder, self._world, is_shared)
            self._world.on_main(finish)

    def _save_adapter(self, folder: Path, tensors: dict[str, Tensor]) -> None:
        config = copy.deepcopy(self._lora)
        assert config is not None
        base = Path(self._base_name)
        config.base_model_name_or_path = str(base.resolve()) if base.exists() else self._base_name
        config.revision = self._source.options.revision
        config.task_type = "CAUSAL_LM"
        config.inference_mode = True
        config.save_pretrained(folder)
        settings = self._source.nf4_settings(self._source.policy_class)
        if settings is not None:
            settings.to_json_file(folder / QUANTIZATION_FILE)
        save_file(tensors, folder / ADAPTER_WEIGHTS, metadata={"format": "pt"})


def declare_stops(folder: Path, generation: GenerationConfig, stop_ids: Collection[int]) -> None:
    """Make stock `generate` stop where sampling did, if the checkpoint's config would not."""
    declared = generation.eos_token_id
    if not isinstance(declared, list):
        declared = [] if declared is None else [declared]
    if missing := sorted(set(stop_ids) - set(declared)):
        generation.eos_token_id = declared + missing
        # Otherwise transformers would rebuild it from the model's config.
        generation._from_model_config = False
        generation.save_pretrained(folder)
