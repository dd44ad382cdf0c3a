"""A rank's peak memory, worked out from the models' configs alone."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoModel

from rlhf.config.schema import Config
from rlhf.distributed.world import World
from rlhf.kernels.cpu.linear import LINEAR_LAYERS
from rlhf.models.loading import Pretrained

# Resident memory also holds the libraries, and the gaps that the allocator leaves between tensors.
_CPU_LIBRARIES, _CPU_SLACK = 0.5e9, 0.2


@dataclass(frozen=True)
class Shape:
    linear: int  # parameters in the layers' matrices
    other: int
    edges: int  # the summed inputs and outputs of those matrices, which is what a LoRA rank costs
    layers: int
    activations: float  # numbers that one layer keeps of a token for the backward pass
    cache: int  # numbers for a token, over all layers
    vocabulary: int
    is_bf16: bool  # as published

    @classmethod
    def of(cls, source: Pretrained) -> "Shape":
        with torch.device("meta"):
            trunk = AutoModel.from_config(source.config, trust_remote_code=source.trust_remote_code)
        config: Any = source.config.get_text_config()
        matrices = [
            module.weight for module in trunk.modules() if isinstance(module, LINEAR_LAYERS)
        ]
        total, embedding = (
            sum(w.numel() for w in part.parameters())
            for part in (trunk, trunk.get_input_embeddings())
        )
        total += (
            0 if source.is_classifier or getattr(config, "tie_word_embeddings", True) else embedding
        )
        width, layers, heads = (
            config.hidden_size,
            config.num_hidden_layers,
            getattr(config, "num_attention_heads", 1),
        )
        keys = (getattr(config, "num_key_value_heads", None) or heads) * (
            getattr(config, "head_dim", None) or width // heads
        )
        inner = getattr(config, "intermediate_size", None) or 4 * width
        other, edges = embedding, sum(sum(matrix.shape) for matrix in matrices)
        is_bf16 = getattr(source.config, "dtype", None) == torch.bfloat16
        return cls(
            total - other,
            other,
            edges,
            layers,
            8 * width + 3 * inner,
            2 * layers * keys,
            config.vocab_size,
            is_bf16,
        )


def estimate(
    config: Config,
    world: World,
    trained: list[Shape],
    frozen: list[Shape],
    longest: int,
    pass_tokens: float,
    rows: int,
) -> dict[str, float]:
    """Bytes by purpose. The policy is the first of `trained`; `rows` of `longest` tokens are sampled at once."""
    on_cpu, rank, policy = world.device.type == "cpu", config.model.lora.rank, trained[0]
    shards, width = world.size if world.sharded else 1, 2 if world.bf16 else 4

    def fixed(shape: Shape) -> float:
        return (
            shape.linear * (2 if world.bf16 or (on_cpu and shape.is_bf16) else 4) + 4 * shape.other
        ) / shards

    learning = (
        sum(rank * shape.edges if rank else shape.linear + shape.other for shape in trained)
        / shards
    )
    resting = [fixed(shape) for shape in frozen] * (on_cpu or not config.parallel.offload)
    tokens = max(min(config.update.microbatch_tokens, pass_tokens), longest)
    kept = 2 + policy.layers / 10 if config.model.activation_checkpointing else policy.layers
    head = 0 if on_cpu else 12 * policy.vocabulary * config.update.microbatch_tokens // 4
    updating = 4 * learning + tokens * policy.activations * kept * width + head
    updating += 4 * learning * (world.size > 1 and not world.sharded)  # DDP's buckets
    is_copied = on_cpu or world.bf16 or world.sharded or rank or config.rollout.max_staleness
    sampling = (
        width
        * (rows * longest * policy.cache + (policy.linear + policy.other) * bool(is_copied))
        * bool(rows)
    )
    parts = {
        "weights and Adam's state": 12 * learning + sum(map(fixed, trained)) * bool(rank),
        "frozen models": sum(resting),
    }
    if config.rollout.max_staleness:
        parts["sampling beside the update"] = (
            updating + sampling + 2 * width * (policy.linear + policy.other) * bool(rows)
        )
    else:
        parts["the update" if updating > sampling else "sampling"] = max(updating, sampling)
    if on_cpu:
        parts["libraries and allocator"] = _CPU_LIBRARIES + _CPU_SLACK * (
            _CPU_LIBRARIES + sum(parts.values())
        )
    return parts
