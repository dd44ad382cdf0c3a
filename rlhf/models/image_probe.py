"""Let a model read images, once a probe has shown that it then gives its own results."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from rlhf.config.schema import DataConfig
from rlhf.data.image_store import ImageStore
from rlhf.data.prompts import encode_prompts
from rlhf.data.schemas import Fields
from rlhf.data.tables import Row
from rlhf.errors import UserError, first_line
from rlhf.models.capabilities import Capabilities, enable_fast_paths, is_close
from rlhf.models.head import ban_tokens, banned_tokens
from rlhf.models.image_feeder import ImageFeeder, feeder_of
from rlhf.models.inputs import ModelInput, hidden_states
from rlhf.models.packing import Pack

# They differ in shape, and neither is square, so that a wrong grid of positions shows.
_PROBE_SIZES = ((168, 56), (56, 112))
_MEDIA_TOKEN_NAMES = ("image_token_id", "video_token_id", "audio_token_id")


@dataclass(frozen=True)
class _Probe:
    """A prompt with images, and the states (tokens, hidden) that stock transformers gives it."""

    tokens: list[int]
    expected: Tensor


@torch.no_grad()
def enable_images(model: PreTrainedModel, store: ImageStore, role: str) -> Capabilities:
    """Do what `enable_fast_paths` does, for a model that is to be shown the store's images.

    A model whose results would not be those of stock transformers is refused.
    """
    try:
        probe = _run_stock(model, store)
        ImageFeeder(store).attach(model)
        actual = hidden_states(model, ModelInput(torch.tensor([probe.tokens])))[0]
        if not is_close(actual, probe.expected):
            raise ValueError("its output changes when each image is encoded by itself")
    except Exception as error:  # model code may fail in any way on an input that it did not expect
        raise UserError(
            f"The {role} ({model.config.model_type}) cannot be trained on images here: "
            f"{first_line(error).rstrip('.')}. Choose one of the families in docs/images.md, and "
            "check that model.processor_kwargs suit the model."
        ) from error
    return enable_fast_paths(model, role, partial(_packing_obstacle, probe))


def ban_media_tokens(model: PreTrainedModel) -> None:
    """Keep a model that reads images from writing a placeholder, which would have no features."""
    if feeder_of(model) is None or banned_tokens(model) is not None:
        return
    vocabulary = model.get_output_embeddings().weight.shape[0]
    tokens = (getattr(model.config, name, None) for name in _MEDIA_TOKEN_NAMES)
    if writable := [token for token in tokens if token is not None and token < vocabulary]:
        ban_tokens(model, writable)


def _run_stock(model: PreTrainedModel, store: ImageStore) -> _Probe:
    """Encode a conversation with two images in both ways, and run the model in the stock way."""
    images = _probe_images()
    content: list[dict[str, Any]] = []
    for image in images:
        content += [{"type": "image", "image": image}, {"type": "text", "text": "What is it?"}]
    messages = [{"role": "user", "content": content}]
    data = DataConfig()
    row = Fields(Row({"prompt": messages}, "the probe"), data)
    (prompt,) = encode_prompts(store.tokenizer, [row], data, store)

    text = store.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    inputs = store.processor(
        images=[images], text=[text], add_special_tokens=False, return_tensors="pt"
    )
    placeholders = [store.token_id if token < 0 else token for token in prompt.tokens]
    if inputs["input_ids"].tolist() != [placeholders]:
        raise ValueError("its processor's tokens for an image depend on the rest of the prompt")
    states = model.base_model(**inputs, use_cache=False).last_hidden_state[0]
    return _Probe(prompt.tokens, states)


def _probe_images() -> list[Any]:
    import PIL.Image

    generator = torch.Generator().manual_seed(0)
    images = []
    for size in _PROBE_SIZES:
        colors = torch.randint(256, (4, 4, 3), generator=generator, dtype=torch.uint8)
        images.append(PIL.Image.fromarray(colors.numpy()).resize(size))
    return images


def _packing_obstacle(probe: _Probe, model: PreTrainedModel) -> str | None:
    # This sequence sorts first, so the probe follows other images in the pack.
    other = sorted(token for token in probe.tokens if token < 0)
    pack = Pack([probe.tokens, other], torch.device("cpu"))
    if not is_close(hidden_states(model, pack.as_input())[0, pack.paths[0]], probe.expected):
        return "an image's tokens do not attend as those of text do"
    return None
