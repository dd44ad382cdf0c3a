"""Write the trained model so that stock transformers, or peft, loads it."""

import copy
from dataclasses import dataclass
from pathlib import Path

from peft import LoraConfig
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from rlhf.distributed.world import World, full_tensor
from rlhf.inference.sampler_model import InferenceCopy
from rlhf.models.loading import Pretrained
from rlhf.models.lora import ADAPTER
from rlhf.utils.files import new_folder


@dataclass
class Exporter:
    weights: InferenceCopy
    lora: LoraConfig | None
    source: Pretrained
    tokenizer: PreTrainedTokenizerBase
    world: World

    @property
    def gives_adapter(self) -> bool:
        """A LoRA run does, unless it began from an adapter: then no saved model lies beneath ours."""
        return self.lora is not None and not self.source.is_adapter

    def export(self, path: Path) -> None:
        """Collective."""
        tensors = self.gather(copied=False)

        def write() -> None:
            with new_folder(path) as folder:
                self.tokenizer.save_pretrained(folder)
                self.write(folder, tensors)

        self.world.on_main(write)

    def gather(self, copied: bool = True) -> dict[str, Tensor]:
        """Collective: what `write` takes, on rank 0's host. Unless `copied`, it may change as training goes on."""
        named = self.weights.weights()
        if self.gives_adapter:
            trained = (
                (name, weight)
                for name, weight in self.weights.source.named_parameters()
                if weight.requires_grad
            )
            named = (
                (f"base_model.model.{name.replace(f'.{ADAPTER}.', '.')}", full_tensor(w))
                for name, w in trained
            )
        return {
            name: weight.to("cpu", copy=copied).float().contiguous()
            for name, weight in named
            if self.world.is_main
        }

    def write(self, folder: Path, tensors: dict[str, Tensor]) -> None:
        if self.lora is not None and self.gives_adapter:
            lora, base = copy.deepcopy(self.lora), self.source.name
            lora.base_model_name_or_path = (
                str(Path(base).resolve()) if Path(base).exists() else base
            )
            lora.task_type, lora.inference_mode = "CAUSAL_LM", True
            lora.save_pretrained(folder)
            save_file(tensors, folder / "adapter_model.safetensors", metadata={"format": "pt"})
        else:
            skeleton = self.weights.blank
            buffers = {
                name: value.cpu()
                for name, value in skeleton.named_buffers()
                if name in skeleton.state_dict()
            }
            skeleton.save_pretrained(folder, state_dict=tensors | buffers)
