"""Tiny random vision-language checkpoints with their processors, and stock results for them."""

import json
import random
from pathlib import Path

import pytest
import torch
import transformers
from PIL import Image
from tokenizers import processors

from rlhf.models.loading.pretrained import Pretrained
from rlhf.utils.versions import has_transformers
from tests.helpers import families
from tests.helpers.byte_models import byte_tokenizer
from tests.helpers.families import BOS, CLOSE, IMAGE, OPEN

needs_images = pytest.mark.skipif(not has_transformers("5.18"), reason="transformers is too old")

VIDEO = CLOSE + 1
AUDIO = CLOSE + 2
_SPECIAL_TOKENS = (
    *families.SPECIAL_TOKENS,
    *("<|video|>", "<audio>"),
    *("<fake_token_around_image>", "<global-img>", "<end_of_utterance>"),
)
_TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ part.text if part.type == 'text' else 'PLACEHOLDER' }}"
    "{% endfor %}{% endif %}<end>{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
)
_TOWER = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 56,
    "patch_size": 14,
    "initializer_range": 0.1,
}
_SQUARE = {"size": {"height": 56, "width": 56}}
_CROP = {"size": {"shortest_edge": 56}, "crop_size": {"height": 56, "width": 56}}
_TILES = {"size": {"longest_edge": 56}, "max_image_size": {"longest_edge": 56}}
_PINPOINTS = {"image_grid_pinpoints": [[56, 112], [112, 56]]}
_CLIP = {
    "patch_size": 14,
    "vision_feature_select_strategy": "default",
    "num_additional_image_tokens": 1,
}
_QWEN_TOWER = {
    "depth": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_heads": 2,
    "patch_size": 14,
    "out_hidden_size": 32,
    "initializer_range": 0.1,
}
_QWEN3_TOWER = _QWEN_TOWER | {"num_position_embeddings": 16}
_QWEN = {
    "model": {
        "video_token_id": VIDEO,
        "vision_start_token_id": OPEN,
        "vision_end_token_id": CLOSE,
    },
    "pixels": ("Qwen2VLImageProcessor", {"size": {"shortest_edge": 3136, "longest_edge": 9408}}),
    "placeholder": "<open><image><close>",
}
_IDEFICS = {"text": "llama", "tower": _TOWER, "model": {"scale_factor": 2, "pad_token_id": 0}}

# For each model type: its text model, its tower, its own settings, and its two processors.
VISION_FAMILIES = {
    "idefics3": _IDEFICS
    | {
        "pixels": ("Idefics3ImageProcessor", _TILES | {"do_image_splitting": False}),
        "processor": ("Idefics3Processor", {"image_seq_len": 4}),
    },
    "llava": {
        "text": "llama",
        "tower": _TOWER | {"model_type": "clip_vision_model"},
        "pixels": ("CLIPImageProcessor", _CROP),
        "processor": ("LlavaProcessor", _CLIP),
    },
    "llava_next": {
        "text": "mistral",
        "tower": _TOWER | {"model_type": "clip_vision_model"},
        "model": _PINPOINTS,
        "pixels": ("LlavaNextImageProcessor", _CROP | _PINPOINTS),
        "processor": ("LlavaNextProcessor", _CLIP),
    },
    "gemma3": {
        "text": "gemma3_text",
        "tower": _TOWER,
        "model": {"mm_tokens_per_image": 4, "boi_token_index": OPEN, "eoi_token_index": CLOSE},
        "pixels": ("Gemma3ImageProcessor", _SQUARE),
        "processor": ("Gemma3Processor", {"image_seq_length": 4}),
        "placeholder": "<open>",
    },
    "gemma4": {
        "text": "gemma4_text",
        "tower": _TOWER
        | {
            "patch_size": 16,
            "head_dim": 8,
            "num_key_value_heads": 2,
            "position_embedding_size": 64,
        },
        "model": {"video_token_id": VIDEO, "audio_token_id": AUDIO},
        "pixels": (
            "Gemma4ImageProcessor",
            {"max_soft_tokens": 70, "feature_extractor_type": "Gemma4AudioFeatureExtractor"},
        ),
        "processor": ("Gemma4Processor", {}),
    },
    "qwen2_5_vl": _QWEN
    | {
        "text": "qwen2_5_vl_text",
        "tower": _QWEN_TOWER | {"fullatt_block_indexes": [0]},
        "processor": ("Qwen2_5_VLProcessor", {}),
    },
    "qwen3_vl": _QWEN
    | {
        "text": "qwen3_vl_text",
        "tower": _QWEN3_TOWER | {"deepstack_visual_indexes": [0]},
        "processor": ("Qwen3VLProcessor", {}),
    },
    "qwen3_5": _QWEN
    | {"text": "qwen3_5_text", "tower": _QWEN3_TOWER, "processor": ("Qwen3VLProcessor", {})},
}


def save_vision_family(name, folder):
    """Save a tiny model with its tokenizer and processor, and return the folder's name."""
    family = VISION_FAMILIES[name]
    tokenizer = _tokenizer()
    text_changes = {"vocab_size": len(tokenizer), "max_position_embeddings": 512}
    if name == "qwen2_5_vl":
        text_changes |= families.SETTINGS["qwen3_vl_text"]
    if name == "gemma4":
        text_changes["vocab_size_per_layer_input"] = len(tokenizer)
    config = transformers.AutoConfig.for_model(
        name,
        text_config=families.family_config(family["text"], **text_changes).to_dict(),
        vision_config=dict(family["tower"]),
        image_token_id=IMAGE,
        **family.get("model", {}),
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.05 * torch.randn_like(weight)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)

    pixel_class, pixel_settings = family["pixels"]
    processor_class, settings = family["processor"]
    template = _TEMPLATE.replace("PLACEHOLDER", family.get("placeholder", "<image>"))
    files = {
        "preprocessor_config.json": pixel_settings | {"image_processor_type": pixel_class},
        "processor_config.json": settings | {"processor_class": processor_class},
        "chat_template.json": {"chat_template": template},
    }
    for file, content in files.items():
        Path(folder, file).write_text(json.dumps(content))
    return str(folder)


def _tokenizer():
    """It adds a BOS, which the chat template does not write."""
    backend = byte_tokenizer(special=_SPECIAL_TOKENS).backend_tokenizer
    backend.post_processor = processors.TemplateProcessing(
        single="<bos> $A", special_tokens=[("<bos>", BOS)]
    )
    names = {
        "image_token": "<image>",
        "video_token": "<|video|>",
        "boi_token": "<open>",
        "eoi_token": "<close>",
        **dict.fromkeys(("audio_token", "boa_token", "eoa_token"), "<audio>"),
    }
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<bos>",
        eos_token="<end>",
        pad_token="<pad>",
        extra_special_tokens=names,
    )


def picture(seed, size=(84, 56)):
    """Return blotches of random colors."""
    return Image.frombytes("RGB", (3, 3), random.Random(seed).randbytes(27)).resize(size)


def question(*parts):
    """Return a user's message of texts and PIL images."""
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image", "image": part}
        for part in parts
    ]
    return {"role": "user", "content": content}


class Stock:
    """A checkpoint as stock transformers runs it, from pixel values."""

    def __init__(self, folder):
        self.model = transformers.AutoModelForImageTextToText.from_pretrained(folder).eval()
        if self.model.config.model_type.startswith(("qwen", "gemma4")):
            # AutoProcessor would want torchvision, for videos.
            source = Pretrained(str(folder), "model.name")
            self.processor = source.processor().load(source.tokenizer())
        else:
            self.processor = transformers.AutoProcessor.from_pretrained(folder)

    def inputs(self, messages):
        return self.processor.apply_chat_template(
            messages,
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        )

    def logprobs(self, messages, response, banned=()):
        """Return the log-probability of each token of a response."""
        inputs = dict(self.inputs(messages))
        start = inputs["input_ids"].shape[1]
        targets = torch.tensor([response])
        inputs["input_ids"] = torch.cat([inputs["input_ids"], targets], 1)
        inputs.pop("attention_mask")
        for name in inputs.keys() & {"token_type_ids", "mm_token_type_ids"}:
            inputs[name] = torch.cat([inputs[name], torch.zeros_like(targets)], 1)
        logits = self.model(**inputs, use_cache=False).logits[0, start - 1 : -1]
        logits = logits.index_fill(1, torch.tensor(banned, dtype=torch.long), -torch.inf)
        return logits.log_softmax(-1).gather(1, targets.T)[:, 0]
