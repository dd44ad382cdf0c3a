"""The published shapes of some models, so that they can be planned and timed with no download."""

from pathlib import Path

from transformers import LlamaConfig, PretrainedConfig, Qwen2Config

_QWEN = {"max_position_embeddings": 32768, "bos_token_id": 151643, "eos_token_id": 151645}
SHAPES: dict[str, PretrainedConfig] = {
    "Qwen/Qwen2.5-0.5B-Instruct": Qwen2Config(
        vocab_size=151936,
        hidden_size=896,
        intermediate_size=4864,
        num_hidden_layers=24,
        num_attention_heads=14,
        num_key_value_heads=2,
        tie_word_embeddings=True,
        **_QWEN,
    ),
    "Qwen/Qwen2.5-7B-Instruct": Qwen2Config(
        vocab_size=152064,
        hidden_size=3584,
        intermediate_size=18944,
        num_hidden_layers=28,
        num_attention_heads=28,
        num_key_value_heads=4,
        tie_word_embeddings=False,
        **_QWEN,
    ),
    "meta-llama/Llama-3.3-70B-Instruct": LlamaConfig(
        vocab_size=128256,
        hidden_size=8192,
        intermediate_size=28672,
        num_hidden_layers=80,
        num_attention_heads=64,
        num_key_value_heads=8,
        tie_word_embeddings=False,
        max_position_embeddings=131072,
    ),
}


def save_shape(name: str, parent: Path) -> Path:
    """Write a folder that holds only the model's config, and return it."""
    folder = parent / name.replace("/", "--")
    SHAPES[name].save_pretrained(folder)
    return folder
