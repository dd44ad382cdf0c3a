"""Load a model that is to be sharded, without ever holding all of it.

The model is built on the meta device, and each parameter is told where its rows lie. Once the
`Parallelizer` has sharded the model, it reads this rank's rows.
"""

import copy
import logging
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from rlhf.distributed.tensors import RowReader, defer
from rlhf.distributed.world import World
from rlhf.models.loading import stored_weights
from rlhf.models.loading.pretrained import SCORE_HEADS, LoadedModel, Pretrained
from rlhf.models.loading.stand_ins import random_weights
from rlhf.models.loading.stored_weights import StoredWeights
from rlhf.models.precision import Precision
from rlhf.utils.devices import is_gpu, is_planned

logger = logging.getLogger(__name__)


class ModelReader:
    """Loads models whole or, if they are to be sharded, with their weights deferred.

    Until a deferred model is placed, code that runs it needs `rlhf.models.loading.stand_ins`.
    """

    def __init__(self, world: World, is_sharded: bool) -> None:
        self._world = world
        self._is_sharded = is_sharded

    def load(
        self,
        source: Pretrained,
        auto_class: Any,
        description: str,
        new_head: bool = False,
        **config_changes: Any,
    ) -> LoadedModel:
        """Do what `Pretrained.load` does. Every rank must call this."""
        if is_planned(self._world.device):
            return LoadedModel(_from_config(source, auto_class, config_changes), "")
        if self._is_sharded and source.is_stored_as_used:
            model, missing = source.load_on_meta(auto_class, description, new_head, config_changes)
            return self._defer_weights(model, source.weight_files(), missing)
        if self._is_sharded and self._world.size > 1:
            logger.warning(
                "Every rank loads all of %s before it is sharded, since its weights must first be "
                "merged or widened. To load it in shards, name its `rlhf export --merge`.",
                source.name,
            )
        return source.load(auto_class, description, new_head, **config_changes)

    def _defer_weights(
        self, model: PreTrainedModel, files: list[str], missing: set[str]
    ) -> LoadedModel:
        stored = StoredWeights(model, files)
        _tie_equal_weights(model, stored)
        _compute_buffers(model)
        buffers = {
            name: stored.read(name).to(buffer.dtype, copy=True)
            for name, buffer in model.named_buffers()
            if name in stored
        }
        model.load_state_dict(buffers, strict=False)

        # Of tied parameters, a checkpoint may hold any one.
        stored_names = {
            weight: name
            for name, weight in model.named_parameters(remove_duplicate=False)
            if weight.is_meta and name in stored
        }
        # Each rank samples some of the weights, so that none has to visit all the files.
        counted = stored_weights.counted_weights(model, missing)
        samples = [
            stored_weights.sample(stored.read(stored_names[weight]) if weight.is_meta else weight)
            for weight in counted[self._world.rank :: self._world.size]
        ]
        hex_samples = self._world.gather_interleaved([sample.hex() for sample in samples])
        digest = stored_weights.digest(map(bytes.fromhex, hex_samples))

        readers = {weight: _stored_reader(stored, name) for weight, name in stored_names.items()}
        _attach_readers(model, readers)
        return LoadedModel(model.eval().requires_grad_(True), digest)


def apply_precision(model: PreTrainedModel, precision: Precision) -> None:
    """Call `Precision.prepare` for a model whose weights may be deferred."""
    precision.store_frozen_as_used(model)  # A stand-in's dtype would not last.
    # On a CPU it runs layers, to choose their kernels.
    with nullcontext() if is_gpu(precision.device) else random_weights(model):
        precision.prepare(model)


def _from_config(source: Pretrained, auto_class: Any, changes: dict[str, Any]) -> PreTrainedModel:
    """Build a model whose weights read as 0, for a run that is only planned. No file is opened."""
    config = copy.deepcopy(source.config)
    config.update(changes)
    with torch.device("meta"):
        model = auto_class.from_config(
            config, dtype=torch.float32, trust_remote_code=source.trust_remote_code
        )
    _compute_buffers(model)
    _attach_readers(model, {})
    return model.eval()


def _tie_equal_weights(model: PreTrainedModel, stored: StoredWeights) -> None:
    """Tie weights that are stored twice, if they are equal. Transformers cannot tell on meta."""
    for target, source in list(model.all_tied_weights_keys.items()):
        if target not in stored or source not in stored:
            continue
        if stored.read(target).float().equal(stored.read(source).float()):
            path, _, attribute = target.rpartition(".")
            setattr(model.get_submodule(path), attribute, model.get_parameter(source))
        else:
            del model.all_tied_weights_keys[target]


def _compute_buffers(model: PreTrainedModel) -> None:
    """Put the buffers on the CPU, with any values that follow from the config."""
    for module in model.modules():
        for name, buffer in list(module.named_buffers(recurse=False)):
            if buffer.is_meta:
                setattr(module, name, torch.zeros_like(buffer, device="cpu"))
        # A module's buffers may be set by its parent.
        vars(module).pop("_is_hf_initialized", None)
    for weight in model.parameters():
        weight._is_hf_initialized = True
    with torch.random.fork_rng([]):
        model.initialize_weights()


def _attach_readers(model: PreTrainedModel, readers: dict[Tensor, RowReader]) -> None:
    """Defer each parameter on the meta device. One without a reader is 0."""
    for name, weight in list(model.named_parameters(remove_duplicate=False)):
        if not weight.is_meta:
            continue
        path, _, attribute = name.rpartition(".")
        module = model.get_submodule(path)
        read = readers.get(weight) or _zero_reader(weight.shape)
        if name.startswith(SCORE_HEADS):  # it is small, and is copied into a value head
            setattr(module, attribute, nn.Parameter(read(slice(None)).to(weight.dtype, copy=True)))
        else:
            defer(module, attribute, read)


# The readers are closures, which a copy of the model shares instead of copying them.


def _stored_reader(stored: StoredWeights, name: str) -> RowReader:
    return lambda rows: stored.read(name, rows)


def _zero_reader(shape: torch.Size) -> RowReader:
    return lambda rows: torch.zeros(()).expand(shape)[rows]
