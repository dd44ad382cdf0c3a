"""Tiny random checkpoints of any model family, with a byte tokenizer.

A name is a model type of transformers, or one of the `VARIANTS` or `MULTIMODAL` below. Each size
in `SMALL` applies to the families whose config has it, so most families need no entry.
"""

import torch
import transformers

from tests.helpers.byte_models import END, byte_tokenizer

SPECIAL_TOKENS = ("<pad>", "<bos>", "<image>", "<open>", "<close>")
PAD, BOS, IMAGE, OPEN, CLOSE = range(END + 1, END + 6)
VOCABULARY = CLOSE + 1
MAX_PARAMETERS = 3_000_000

SMALL = {
    "vocab_size": VOCABULARY,
    "vocab_size_per_layer_input": VOCABULARY,
    "pad_token_id": PAD,
    "bos_token_id": BOS,
    "eos_token_id": END,
    "initializer_range": 0.1,
    # Widths and depth
    **dict.fromkeys(("hidden_size", "n_embd", "d_model", "word_embed_proj_dim"), 32),
    **dict.fromkeys(("intermediate_size", "intermediate_size_mlp", "ffn_dim"), 48),
    **dict.fromkeys(("ffn_hidden_size", "dense_intermediate_size", "dff"), 48),
    **dict.fromkeys(("num_hidden_layers", "n_layer", "n_layers", "num_layers"), 4),
    **dict.fromkeys(("max_position_embeddings", "n_positions", "max_seq_len"), 256),
    "hidden_size_per_layer_input": 8,
    "laurel_rank": 4,
    # Attention
    **dict.fromkeys(("num_attention_heads", "n_head", "n_heads", "attention_heads"), 4),
    "num_key_value_heads": 2,
    "head_dim": 8,
    "global_head_dim": 16,
    "rotary_dim": 4,
    "sliding_window": 6,
    "attention_chunk_size": 6,
    # Latent attention
    "kv_lora_rank": 16,
    "q_lora_rank": 16,
    "qk_rope_head_dim": 4,
    "qk_nope_head_dim": 4,
    "v_head_dim": 8,
    # Experts
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"), 4),
    **dict.fromkeys(("num_experts_per_tok", "moe_k"), 2),
    **dict.fromkeys(("moe_intermediate_size", "shared_intermediate_size"), 16),
    "shared_expert_intermediate_size": 16,
    "moe_shared_expert_intermediate_size": 16,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    # Recurrent layers
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "mamba_n_heads": 8,
    "mamba_d_head": 8,
    "mamba_d_state": 4,
    "mamba_chunk_size": 8,
    "state_size": 4,
    "chunk_size": 8,
}
_VISION = {
    **dict.fromkeys(("hidden_size", "intermediate_size", "mm_embed_dim", "mm_posemb_size"), 16),
    **dict.fromkeys(("vision_output_dim", "projector_input_dim", "projector_output_dim"), 16),
    **dict.fromkeys(("position_embedding_size", "output_proj_dims"), 16),
    **dict.fromkeys(("num_attention_heads", "num_heads", "num_key_value_heads"), 2),
    **dict.fromkeys(("num_hidden_layers", "depth"), 1),
    **dict.fromkeys(("head_dim", "global_head_dim"), 8),
    "image_size": 28,
    "patch_size": 14,
    "out_hidden_size": 32,
    "num_position_embeddings": 4,
    "deepstack_visual_indexes": [0],
}

_SLIDING = {"layer_types": ["sliding_attention", "full_attention"] * 2}
_LATENT = {"num_key_value_heads": 4, "head_dim": 4}
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_MROPE = {"rope_parameters": _ROPE | {"mrope_section": [2, 1, 1]}}
_PARTIAL_MROPE = {
    "head_dim": 32,
    "rope_parameters": _MROPE["rope_parameters"] | {"partial_rotary_factor": 0.25},
}
_LONGROPE = _ROPE | {
    "rope_type": "longrope",
    "original_max_position_embeddings": 16,
    "short_factor": [1.0] * 4,
    "long_factor": [1.0, 2.0, 4.0, 8.0],
}

# What a model type needs beside `SMALL`.
SETTINGS = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "falcon_h1": {"mamba_d_ssm": 64},
    "gemma3_text": _SLIDING,
    "gemma3n_text": _SLIDING
    | {"num_kv_shared_layers": 2, "activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0]},
    "gemma4_text": _SLIDING,
    "gpt_neo": {"num_heads": 4, "attention_types": [[["global", "local"], 2]], "window_size": 6},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8, "n_groups": 2},
    # With the default scales, a tiny model is sure of every token, and has nothing to learn from.
    "minicpm3": {"dim_model_base": 16, "scale_emb": 2},
    "nemotron_h": {
        "layers_block_type": ["mamba", "moe", "attention", "mlp"],
        "mamba_num_heads": 8,
        "mamba_head_dim": 8,
        "ssm_state_size": 4,
        "n_groups": 2,
    },
    "qwen3_5_moe_text": _PARTIAL_MROPE,
    "qwen3_5_text": _PARTIAL_MROPE,
    "qwen3_vl_text": _MROPE,
}
# Each is a model type with settings that take another path through its code.
VARIANTS = {
    "deepseek_v3_uneven": ("deepseek_v3", {"qk_nope_head_dim": 8}),  # keys wider than values
    "gemma4_moe": (
        "gemma4_text",
        {
            "enable_moe_block": True,
            "top_k_experts": 2,
            "hidden_size_per_layer_input": 0,
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
        },
    ),
    "gemma4_shared_kv": (
        "gemma4_text",
        {"num_kv_shared_layers": 2, "final_logit_softcapping": 30.0},
    ),
    "phi3_longrope": (
        "phi3",
        {"original_max_position_embeddings": 16, "rope_parameters": _LONGROPE},
    ),
}
# Each is a model type that wraps a text model: that model's type, and the wrapper's settings.
MULTIMODAL = {
    "gemma3": (
        "gemma3_text",
        {
            "mm_tokens_per_image": 4,
            "image_token_index": IMAGE,
            "boi_token_index": OPEN,
            "eoi_token_index": CLOSE,
        },
    ),
    "gemma4": (
        "gemma4_text",
        {"image_token_id": IMAGE, "audio_token_id": OPEN, "video_token_id": CLOSE},
    ),
    "llama4": ("llama4_text", {}),
    "mistral3": ("mistral", {}),
    "qwen3_5": ("qwen3_5_text", {}),
    "qwen3_5_moe": ("qwen3_5_moe_text", {}),
    "qwen3_vl": ("qwen3_vl_text", {}),
}


def auto_class(name):
    """Return the class of transformers that loads the family's whole checkpoint."""
    if name in MULTIMODAL:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def family_config(name, **changes):
    """Return a tiny config. The `changes` go to the text model."""
    if name in VARIANTS:
        model_type, settings = VARIANTS[name]
        return family_config(model_type, **settings | changes)
    config_class = transformers.CONFIG_MAPPING[name]
    if name not in MULTIMODAL:
        return _shrunk(config_class, SMALL, SETTINGS.get(name, {}) | changes)
    text_type, settings = MULTIMODAL[name]
    default_vision = config_class().vision_config
    vision_class = config_class.sub_configs["vision_config"]
    if default_vision is not None:
        vision_class = type(default_vision)
    return config_class(
        text_config=family_config(text_type, **changes).to_dict(),
        vision_config=_shrunk(vision_class, _VISION, {}).to_dict(),
        **settings,
    )


def _shrunk(config_class, sizes, settings):
    defaults = config_class().to_dict()
    sizes = {key: size for key, size in sizes.items() if key in defaults}
    if "kv_lora_rank" in sizes:
        sizes |= _LATENT
    return config_class(**sizes | settings)


def make_family(name, seed=0, **changes):
    """Return a tiny model with eager attention, in which no weight is exactly 0 or 1."""
    config = family_config(name, **changes)
    with torch.device("meta"):
        size = auto_class(name).from_config(config).num_parameters()
    if size > MAX_PARAMETERS:
        raise ValueError(f"{name} still has {size} parameters")
    torch.manual_seed(seed)
    model = auto_class(name).from_config(config, attn_implementation="eager").eval()
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.02 * torch.randn_like(weight)
    return model


def save_family(name, folder, **changes):
    """Save a tiny model and its tokenizer, and return the folder's name."""
    make_family(name, **changes).save_pretrained(folder)
    tokenizer = byte_tokenizer(special=SPECIAL_TOKENS)
    tokenizer.pad_token = "<pad>"
    tokenizer.save_pretrained(folder)
    return str(folder)
