"""Estimate a rank's peak memory from the models' configs alone."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoModel

from rlhf.config.schema import Config
from rlhf.kernels.cpu.linear import LINEAR_LAYERS
from rlhf.models.loading import Pretrained
from rlhf.models.precision import Precision

# Resident memory also holds the libraries, and the gaps that the allocator leaves between tensors.
_CPU_LIBRARY_BYTES = 0.5e9
_CPU_SLACK = 0.2


@dataclass(frozen=True)
class ModelShape:
    """The sizes of a model that decide its memory, counted in numbers and not in bytes."""

    matrices: int  # parameters in the layers' matrices
    embedding: int  # parameters in the embedding
    lora_per_rank: int  # the summed inputs and outputs of the matrices
    layers: int
    activations: float  # what one layer keeps of a token for the backward pass
    cache: int  # keys and values of a token, over all layers
    vocabulary: int
    published_in_bf16: bool

    @property
    def parameters(self) -> int:
        return self.matrices + self.embedding

    @classmethod
    def of(cls, source: Pretrained) -> "ModelShape":
        """Measure a checkpoint's model on the meta device."""
        with torch.device("meta"):
            trunk = AutoModel.from_config(source.config, trust_remote_code=source.trust_remote_code)
        config: Any = source.config.get_text_config()
        embedding = sum(weight.numel() for weight in trunk.get_input_embeddings().parameters())
        total = sum(weight.numel() for weight in trunk.parameters())
        if not (source.is_classifier or getattr(config, "tie_word_embeddings", True)):
            total += embedding  # the output head is as large again
        linears = [module for module in trunk.modules() if isinstance(module, LINEAR_LAYERS)]
        heads = getattr(config, "num_attention_heads", 1)
        key_heads = getattr(config, "num_key_value_heads", None) or heads
        head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
        mlp_width = getattr(config, "intermediate_size", None) or 4 * config.hidden_size
        return cls(
            matrices=total - embedding,
            embedding=embedding,
            lora_per_rank=sum(sum(linear.weight.shape) for linear in linears),
            layers=config.num_hidden_layers,
            activations=8 * config.hidden_size + 3 * mlp_width,
            cache=2 * config.num_hidden_layers * key_heads * head_dim,
            vocabulary=config.vocab_size,
            published_in_bf16=getattr(source.config, "dtype", None) == torch.bfloat16,
        )


@dataclass(frozen=True)
class MemoryEstimate:
    """The memory of one rank in one run.

    Attributes:
        trained: The models that learn, the policy first.
        frozen: The reference and reward models.
        longest_sequence: In tokens.
        minibatch_tokens: This rank's tokens in one optimiser step.
        sampling_rows: The responses that this rank has in flight, or 0 if it does not sample.
    """

    config: Config
    precision: Precision
    num_ranks: int
    trained: list[ModelShape]
    frozen: list[ModelShape]
    longest_sequence: int
    minibatch_tokens: float
    sampling_rows: int = 0

    def bytes_by_purpose(self) -> dict[str, float]:
        """Return the parts whose sum is the peak."""
        weights = 12 * self._trained_parameters()  # float32 weights, and Adam's two moments
        if self.config.model.lora.rank:
            weights += sum(map(self._frozen_bytes, self.trained))
        parts = {"weights and Adam's state": weights}
        if self._on_cpu or not self.config.parallel.offload:
            parts["frozen models"] = sum(map(self._frozen_bytes, self.frozen))

        update = self._update_bytes()
        sampling = self._sampling_bytes()
        if self.config.rollout.max_staleness:
            snapshots = 2 * self._policy_copy_bytes() if self.sampling_rows else 0
            parts["sampling beside the update"] = update + sampling + snapshots
        elif update > sampling:
            parts["the update"] = update
        else:
            parts["sampling"] = sampling
        if self._on_cpu:
            slack = _CPU_SLACK * (_CPU_LIBRARY_BYTES + sum(parts.values()))
            parts["libraries and allocator"] = _CPU_LIBRARY_BYTES + slack
        return parts

    @property
    def _on_cpu(self) -> bool:
        return self.precision.device.type == "cpu"

    @property
    def _is_sharded(self) -> bool:
        return self.config.parallel.mode == "fsdp2"

    @property
    def _num_shards(self) -> int:
        return self.num_ranks if self._is_sharded else 1

    def _trained_parameters(self) -> float:
        lora_rank = self.config.model.lora.rank
        if lora_rank:
            total = sum(lora_rank * shape.lora_per_rank for shape in self.trained)
        else:
            total = sum(shape.parameters for shape in self.trained)
        return total / self._num_shards

    def _frozen_bytes(self, shape: ModelShape) -> float:
        is_stored_in_bf16 = self.precision.is_bf16 or (self._on_cpu and shape.published_in_bf16)
        matrix_bytes = shape.matrices * (2 if is_stored_in_bf16 else 4)
        return (matrix_bytes + 4 * shape.embedding) / self._num_shards

    def _policy_copy_bytes(self) -> int:
        return self.trained[0].parameters * self.precision.matmul_dtype.itemsize

    def _update_bytes(self) -> float:
        policy = self.trained[0]
        budget = self.config.update.microbatch_tokens
        tokens = max(min(budget, self.minibatch_tokens), self.longest_sequence)
        layers_kept: float = policy.layers
        if self.config.model.activation_checkpointing:
            layers_kept = 2 + policy.layers / 10
        gradients = 4 * self._trained_parameters()
        total = gradients
        total += tokens * policy.activations * layers_kept * self.precision.matmul_dtype.itemsize
        if not self._on_cpu:
            total += 12 * policy.vocabulary * budget // 4  # three copies of a chunk of logits
        if self.num_ranks > 1 and not self._is_sharded:
            total += gradients  # DDP's buckets
        return total

    def _sampling_bytes(self) -> float:
        if not self.sampling_rows:
            return 0
        cache = self.sampling_rows * self.longest_sequence * self.trained[0].cache
        total = cache * self.precision.matmul_dtype.itemsize
        shares_weights = not (
            self._on_cpu
            or self.precision.is_bf16
            or self._is_sharded
            or self.config.model.lora.rank
            or self.config.rollout.max_staleness
        )
        if not shares_weights:
            total += self._policy_copy_bytes()
        return total
