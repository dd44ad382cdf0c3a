"""Write the trained model so that the tools which loaded its base load it too."""

import copy
import logging
from collections.abc import Callable, Collection
from pathlib import Path

import torch
from peft import LoraConfig
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from rlhf.distributed.folders import discarding_on_failure, make_partial_folder
from rlhf.distributed.world import World
from rlhf.errors import RunError
from rlhf.models.base_files import BaseFiles
from rlhf.models.fingerprint import fingerprint_of_files, sample
from rlhf.models.loading import Pretrained
from rlhf.models.model_files import ModelFiles
from rlhf.models.quantization import QUANTIZATION_FILE
from rlhf.models.score_models import writes_text
from rlhf.models.stored_adapter import ADAPTER_WEIGHTS, BASE_FINGERPRINT
from rlhf.models.stored_weights import StoredWeights
from rlhf.models.trained import is_stored_whole
from rlhf.models.usage import Usage
from rlhf.models.weights import ModelWeights
from rlhf.utils.devices import is_planned
from rlhf.utils.files import partial_name, publish, writing

logger = logging.getLogger(__name__)

CARD = "README.md"


class Exporter:
    """Writes a model's current weights as a whole model, or as an adapter.

    Every rank must make one, soon after the model was loaded, and call the same methods.

    Args:
        weights: Reads the weights.
        lora: The settings of the model's adapter, if it has one.
        source: The model that training began from.
        tokenizer: Its tokenizer.
        world: The ranks.
        usage: How the model is prompted and decoded. By default that is greedily.

    Attributes:
        writes_adapter: True for a LoRA run, unless it began from an adapter or a checkpoint. Then
            no saved model lies beneath ours, and the merged model is written.
    """

    def __init__(
        self,
        weights: ModelWeights,
        lora: LoraConfig | None,
        source: Pretrained,
        tokenizer: PreTrainedTokenizerBase,
        world: World,
        usage: Usage | Collection[int] = (),
    ) -> None:
        self.writes_adapter = lora is not None and is_stored_whole(source)
        self._weights = weights
        self._lora = lora
        self._source = source
        self._tokenizer = tokenizer
        self._world = world
        self._usage = usage if isinstance(usage, Usage) else Usage(usage)
        self._unused_weights: dict[str, Tensor] = {}
        if not is_planned(world.device):
            world.on_main(self._read_base)

    def export(self, path: Path) -> None:
        """Write all of it to a new folder, in float32, and compare what was written."""
        samples: dict[str, bytes] = {}

        def write(folder: Path, is_shared: bool) -> None:
            samples.update(self._write_weights(folder, torch.float32, is_shared, is_final=True))

        def add_files(folder: Path) -> None:
            self._add_files(folder)
            card = (
                "With `name` set to this folder, this code uses the model as training did.\n\n"
                f"```python\n{self.example(folder, path.name)}\n```\n"
            )
            (folder / CARD).write_text(card, "utf-8")

        self._publish(path, write, add_files)
        self._world.on_main(lambda: self._compare(path, samples))

    def export_weights(self, path: Path, dtype: torch.dtype) -> None:
        """Write only the weights and their config, for a server. An adapter stays in float32."""

        def write(folder: Path, is_shared: bool) -> None:
            self._write_weights(folder, torch.float32 if self.writes_adapter else dtype, is_shared)

        self._publish(path, write, lambda folder: None)

    def write_into(self, folder: Path, dtype: torch.dtype) -> None:
        """Write all of it but a card into a folder that exists, with the weights in `dtype`."""
        self._write_weights(folder, dtype, is_shared=False, is_final=True)
        self._world.on_main(lambda: self._add_files(folder))

    def example(self, folder: Path, name: str) -> str:
        """Return the code with which to use what was written to `folder`, once it is `name`."""
        return self._usage.example(folder, name, self._weights.new_skeleton(), self._tokenizer)

    def _read_base(self) -> None:
        source = self._source
        model = None if self.writes_adapter else self._weights.new_skeleton()
        self._base = BaseFiles(source, self._tokenizer, model)
        self._unused_weights = self._base.unused_weights
        if self.writes_adapter:
            self._base_fingerprint = fingerprint_of_files(source.weight_files())
            self._base_revision = source.options.revision or source.commit()

    def _publish(
        self, path: Path, write: Callable[[Path, bool], None], add_files: Callable[[Path], None]
    ) -> None:
        folder = partial_name(path)
        is_shared = make_partial_folder(path, self._world)

        def finish() -> None:
            with writing(path):
                add_files(folder)
                publish(path)

        with discarding_on_failure(path, self._world):
            write(folder, is_shared)
            self._world.on_main(finish)

    def _write_weights(
        self, folder: Path, dtype: torch.dtype, is_shared: bool, is_final: bool = False
    ) -> dict[str, bytes]:
        """If the files are for a reader, return on rank 0 a `sample` of each weight."""
        if not self.writes_adapter:
            files = ModelFiles(self._weights, dtype, is_final=is_final)
            files.write(folder, self._world, is_shared, self._unused_weights if is_final else {})
            return files.samples
        tensors = {}
        for name, weight in self._weights.adapter():
            if self._world.is_main:
                tensors[name] = weight.to("cpu", dtype).contiguous()
        self._world.on_main(lambda: self._save_adapter(folder, tensors))
        return {name: sample(tensor) for name, tensor in tensors.items()} if is_final else {}

    def _save_adapter(self, folder: Path, tensors: dict[str, Tensor]) -> None:
        config = copy.deepcopy(self._lora)
        assert config is not None
        name = self._source.name
        config.base_model_name_or_path = str(Path(name).resolve()) if Path(name).exists() else name
        config.revision = self._base_revision
        config.task_type = "CAUSAL_LM"
        config.inference_mode = True
        settings = self._source.nf4_settings(self._source.policy_class)
        metadata = {"format": "pt", BASE_FINGERPRINT: self._base_fingerprint}
        with writing(folder):
            config.save_pretrained(folder)
            if settings is not None:
                settings.to_json_file(folder / QUANTIZATION_FILE)
            save_file(tensors, folder / ADAPTER_WEIGHTS, metadata=metadata)

    def _add_files(self, folder: Path) -> None:
        if not self.writes_adapter:
            self._base.restore_config(folder)
        self._base.write_tokenizer(folder, self._tokenizer)
        model = self._weights.new_skeleton()
        if writes_text(model):
            self._usage.write_generation_config(folder, model.generation_config)

    def _compare(self, folder: Path, samples: dict[str, bytes]) -> None:
        """Read a sample of each weight back by transformers' names, and load no whole model."""
        stored: dict[str, Tensor] | StoredWeights
        if self.writes_adapter:
            stored = load_file(folder / ADAPTER_WEIGHTS)
        else:
            files = map(str, folder.glob("*.safetensors"))
            stored = StoredWeights(self._weights.new_skeleton(), files)
        for name, expected in samples.items():
            if name not in stored or sample(stored[name]) != expected:
                raise RunError(
                    f"{folder} does not give the trained {name} back. The checkpoints are not "
                    "affected. Check the disk, and write the model with rlhf export."
                )
        logger.info(
            "Read back from %s, a probe of each of %d weights equals the trained one.",
            folder,
            len(samples),
        )
