"""Write a model in its checkpoint's own layout, a few layers at a time.

No rank ever holds more of it than one file's worth.
"""

import json
import re
from concurrent.futures import Future, wait
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import GenerationConfig
from transformers.core_model_loading import revert_weight_conversion

from rlhf.distributed.world import World
from rlhf.models.adapters.quantization import packed_layers
from rlhf.models.loading.stored_weights import sample
from rlhf.models.structure import has_tied_head, path_of
from rlhf.models.weights import ModelWeights, NamedWeights
from rlhf.utils.files import sync, writing
from rlhf.utils.threads import in_background

_FILE_BYTES = 5 * 10**9
# The path of a numbered block, such as `model.layers.3.`.
_BLOCK = re.compile(r".*?\.\d+\.")


class ModelFiles:
    """A model's current weights as a checkpoint stores them, with any adapters merged.

    Args:
        weights: Reads the weights.
        dtype: The dtype of the matrices. Vectors and buffers are small, and are not rounded.
        unties_head: Whether to give a head that is tied to the embedding as a weight of its own.
        is_final: Whether the files are for a reader, and not for a sampler. Vectors then have
            `dtype` too, and `samples` is filled.

    Attributes:
        samples: A `sample` of each weight that has been read, by its name in the model.
    """

    def __init__(
        self,
        weights: ModelWeights,
        dtype: torch.dtype,
        unties_head: bool = False,
        is_final: bool = False,
    ) -> None:
        self.samples: dict[str, bytes] = {}
        self._is_final = is_final
        self._weights = weights
        self._dtype = dtype
        self._skeleton = weights.new_skeleton()
        state = self._skeleton.state_dict()
        self._buffers = {
            name: buffer for name, buffer in self._skeleton.named_buffers() if name in state
        }
        self._shapes = {name: tensor.shape for name, tensor in state.items()}
        for path, layer in packed_layers(self._skeleton).items():
            self._shapes[f"{path}.weight"] = torch.Size([layer.out_features, layer.in_features])
        self._unties_head = unties_head and has_tied_head(self._skeleton)
        names = [*weights.names, *self._buffers]
        if self._unties_head:
            names.append(
                path_of(self._skeleton, self._skeleton.get_output_embeddings()) + ".weight"
            )
        never_saved = self._skeleton._keys_to_ignore_on_save or ()
        # To turn weights back into their stored form, transformers may need all those of a block.
        blocks: dict[str, list[str]] = {}
        for name in names:
            if name not in never_saved:
                block = _BLOCK.match(name)
                blocks.setdefault(block[0] if block else "", []).append(name)
        self._blocks = list(blocks.values())

    def stream(self) -> NamedWeights:
        """Yield every tensor under its stored name, on its device. Every rank must iterate."""
        for names in self._blocks:
            yield from self._read_block(names).items()

    def write_config(self, folder: Path) -> None:
        """Write the model's config, and its own code if it has any."""
        skeleton = self._weights.new_skeleton().to(self._dtype)
        if self._unties_head:
            skeleton.config.tie_word_embeddings = False
            skeleton.config.get_text_config().tie_word_embeddings = False
        # transformers refuses to save some generation configs that it loads.
        skeleton.generation_config = GenerationConfig()
        with writing(folder):
            skeleton.save_pretrained(folder, state_dict={})

    def write(
        self, folder: Path, world: World, is_shared: bool, extra: dict[str, Tensor] | None = None
    ) -> None:
        """Write the weights, rank 0's `extra` tensors and the config. Every rank must call this.

        If all of them see the folder, the ranks write its files in turn, and else rank 0 does.
        """
        # The config comes first, since transformers deletes any weights that it finds beside it.
        world.on_main(lambda: self.write_config(folder))
        files = self._plan_files()
        writes: list[Future[None]] = []
        weight_map: dict[str, str] = {}
        total_size = 0
        for index, blocks in enumerate(files):
            writer = index % world.size if is_shared else 0
            is_ours = writer == world.rank
            if is_ours and writes:
                wait(writes)  # the last file leaves memory before the next one enters
            tensors = self._gather(blocks, keep=is_ours)
            if is_ours:
                if index == 0 and extra:
                    tensors = extra | tensors
                name = _file_name(index, len(files))
                weight_map |= dict.fromkeys(tensors, name)
                total_size += sum(tensor.nbytes for tensor in tensors.values())
                writes.append(in_background(partial(_write_file, folder / name, tensors)))
        wait(writes)
        with world.propagate_errors():
            for write in writes:
                write.result()
        contents = world.gather_on_main([(weight_map, total_size)])
        if len(files) > 1:
            world.on_main(lambda: _write_index(folder, contents))

    def _plan_files(self) -> list[list[list[str]]]:
        """Return the blocks of each file."""
        files: list[list[list[str]]] = [[]]
        size = 0
        for names in self._blocks:
            numel = sum(self._shapes[name].numel() for name in names)
            block_size = numel * self._dtype.itemsize
            if files[-1] and size + block_size > _FILE_BYTES:
                files.append([])
                size = 0
            files[-1].append(names)
            size += block_size
        return files

    def _gather(self, blocks: list[list[str]], keep: bool) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for names in blocks:
            block = self._read_block(names)
            if keep:
                tensors |= {name: tensor.cpu().contiguous() for name, tensor in block.items()}
        return tensors

    def _read_block(self, names: list[str]) -> dict[str, Tensor]:
        tensors = {}
        for name in names:
            if name in self._buffers:
                tensors[name] = self._buffers[name]
                continue
            # transformers loads these parts in float32, whatever the dtype.
            exact_parts = self._skeleton._keep_in_fp32_modules_strict or ()
            is_exact = any(part in name for part in exact_parts)
            is_exact |= len(self._shapes[name]) < 2 and not self._is_final
            tensors[name] = self._weights.rounded(name, torch.float32 if is_exact else self._dtype)
            if self._is_final:
                self.samples[name] = sample(tensors[name])
        return revert_weight_conversion(self._skeleton, tensors)


def _file_name(index: int, count: int) -> str:
    if count == 1:
        return "model.safetensors"
    return f"model-{index + 1:05d}-of-{count:05d}.safetensors"


def _write_file(path: Path, tensors: dict[str, Tensor]) -> None:
    """Write the tensors, and free them."""
    with writing(path):
        save_file(tensors, path, metadata={"format": "pt"})
        sync(path)  # another node cannot flush what this one has cached
    tensors.clear()


def _write_index(folder: Path, contents: list[tuple[dict[str, str], int]]) -> None:
    """Write the index, from each rank's file of each tensor and its number of bytes."""
    index = {
        "metadata": {"total_size": sum(size for _, size in contents)},
        "weight_map": {name: file for files, _ in contents for name, file in files.items()},
    }
    path = folder / "model.safetensors.index.json"
    with writing(path):
        path.write_text(json.dumps(index, indent=2, sort_keys=True))
