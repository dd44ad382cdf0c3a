"""Show a model images: the hook that feeds their features in, and the probe that checks it."""

import inspect
import threading
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from rlhf.config.schema import DataConfig
from rlhf.data.image_store import ImageStore, locate_tokens
from rlhf.data.prompts import encode_prompts
from rlhf.data.schemas import Fields
from rlhf.data.tables import Row
from rlhf.errors import UserError, first_line
from rlhf.models.capabilities import Capabilities, enable_fast_paths, is_close
from rlhf.models.head import ban_tokens, banned_tokens
from rlhf.models.layouts.inputs import ModelInput, hidden_states
from rlhf.models.layouts.packing import Pack

_CACHE_BYTES = 2 * 2**30
# Some models are told under one of these names which tokens belong to images.
_TOKEN_TYPE_NAMES = ("token_type_ids", "mm_token_type_ids")

# They differ in shape, and neither is square, so that a wrong grid of positions shows.
_PROBE_SIZES = ((168, 56), (56, 112))
_MEDIA_TOKEN_NAMES = ("image_token_id", "video_token_id", "audio_token_id")


@dataclass(frozen=True)
class _Features:
    """What the vision tower makes of one image with N tokens. The tensors are on the host.

    Attributes:
        states: (layers, N, hidden). The first are the tokens' embeddings. Any others are added to
            the states of the language model's first layers, as in Qwen3-VL.
        output_class: The class in which the model takes them.
        is_list: Whether that class holds a list of tensors, rather than one tensor.
        token_types: The names under which the model is told which tokens belong to images.
        grid: (axes, N), if the model places an image's tokens on a grid: how far each token lies
            from the position that text would have there.
        shift: How far such a model moves all the text after the image.
    """

    states: Tensor
    output_class: Any
    is_list: bool
    token_types: tuple[str, ...]
    grid: Tensor | None
    shift: int


class ImageFeeder:
    """A hook on a model's trunk that turns image tokens back into placeholders and features.

    The vision tower is frozen, so the policy, its reference and the sampler all share one feeder.
    An image goes through the tower when any of them first meets it.
    """

    def __init__(self, store: ImageStore) -> None:
        self._store = store
        self._cache: OrderedDict[int, _Features] = OrderedDict()
        self._cached_bytes = 0
        self._lock = threading.Lock()  # a sampler may run while the policy trains

    def __deepcopy__(self, memo: dict[int, Any]) -> "ImageFeeder":
        return self

    def attach(self, model: PreTrainedModel) -> None:
        """Let the model, and every later copy of it, read image tokens."""
        model.base_model.image_feeder = self
        model.base_model.register_forward_pre_hook(self._feed, with_kwargs=True)

    def position_shift(self, trunk: PreTrainedModel, tokens: list[int]) -> int:
        """Return how far the images among `tokens` move the positions of all that follows."""
        places = (locate_tokens(token) for token in tokens if token < 0)
        return sum(self._features(trunk, key).shift for key, offset in places if offset == 0)

    @torch.compiler.disable
    def _rewrite(self, trunk: PreTrainedModel, kwargs: dict[str, Any]) -> dict[str, Any]:
        input_ids = kwargs["input_ids"]
        tokens = input_ids.cpu()
        is_image = tokens < 0
        if not is_image.any():
            return kwargs
        keys, offsets = locate_tokens(tokens[is_image])
        keys, lengths = keys.unique_consecutive(return_counts=True)
        images = [self._features(trunk, key) for key in keys.tolist()]
        runs = list(zip(images, offsets.split(lengths.tolist()), strict=True))

        device = input_ids.device
        states = torch.cat([image.states[:, run] for image, run in runs], 1).to(device)
        changes = {
            "input_ids": input_ids.masked_fill(input_ids < 0, self._store.token_id),
            "mm_encoder_outputs": {"image": _encoder_output(images[0], states)},
        }
        for name in images[0].token_types:
            changes[name] = (input_ids < 0).long()
        if images[0].grid is not None:
            changes["position_ids"] = _grid_positions(is_image, runs, kwargs)
        return kwargs | changes

    def _feed(
        self, trunk: PreTrainedModel, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if args:
            kwargs = kwargs | {"input_ids": args[0]}
        # A decode step holds no image, and must not wait for the device to find that out.
        if kwargs["input_ids"].shape[1] > 1:
            kwargs = self._rewrite(trunk, kwargs)
        return args[1:], kwargs

    def _features(self, trunk: PreTrainedModel, key: int) -> _Features:
        with self._lock:
            if key not in self._cache:
                self._cache[key] = self._encode(trunk, key)
                self._cached_bytes += self._cache[key].states.nbytes
            self._cache.move_to_end(key)
            while self._cached_bytes > _CACHE_BYTES and len(self._cache) > 1:
                _, oldest = self._cache.popitem(last=False)
                self._cached_bytes -= oldest.states.nbytes
            return self._cache[key]

    @torch.no_grad()
    def _encode(self, trunk: PreTrainedModel, key: int) -> _Features:
        """Run the tower on one image alone, so that its features do not depend on the batch."""
        inputs = self._store.model_inputs(key)
        device = trunk.get_input_embeddings().weight.device
        pixels = _arguments_of(trunk.get_image_features, inputs)
        pixels = {name: value.to(device) for name, value in pixels.items()}
        output = trunk.get_image_features(**pixels, return_dict=True)
        layers = [output.pooler_output, *(output.get("deepstack_features") or ())]

        grid = None
        shift = 0
        if hasattr(trunk, "get_rope_index"):
            positions, delta = trunk.get_rope_index(**_arguments_of(trunk.get_rope_index, inputs))
            (places,) = torch.where(inputs["input_ids"][0] == self._store.token_id)
            grid = positions[:, 0, places] - places
            shift = int(delta)
        trunk_inputs = _arguments_of(trunk.forward, inputs)
        return _Features(
            states=torch.stack([_as_rows(layer) for layer in layers]).cpu(),
            output_class=type(output),
            is_list=not isinstance(output.pooler_output, Tensor),
            token_types=tuple(name for name in _TOKEN_TYPE_NAMES if name in trunk_inputs),
            grid=grid,
            shift=shift,
        )


def feeder_of(model: PreTrainedModel) -> ImageFeeder | None:
    """Return the model's feeder, or None if the run shows it no images."""
    return getattr(model.base_model, "image_feeder", None)


def position_shift(model: PreTrainedModel, prompt: list[int]) -> int:
    """Return what must be added to the position of each token that is decoded after a prompt."""
    feeder = feeder_of(model)
    return 0 if feeder is None else feeder.position_shift(model.base_model, prompt)


def _arguments_of(function: Callable[..., Any], inputs: dict[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters
    return {name: value for name, value in inputs.items() if name in parameters}


def _as_rows(features: Any) -> Tensor:
    """Return a tensor, or a list of them, as (tokens, hidden)."""
    if isinstance(features, Tensor):
        return features.flatten(0, -2)
    return torch.cat([_as_rows(part) for part in features])


def _encoder_output(like: _Features, states: Tensor) -> Any:
    """Return `states` (layers, tokens, hidden) as if they were those of one large image."""
    embeddings, *deeper = states
    fields: dict[str, Any] = {"pooler_output": [embeddings] if like.is_list else embeddings[None]}
    if deeper:
        fields["deepstack_features"] = [[layer] for layer in deeper]
    return like.output_class(**fields)


def _grid_positions(
    is_image: Tensor, runs: list[tuple[_Features, Tensor]], kwargs: dict[str, Any]
) -> Tensor:
    """Return the position ids (axes, batch, tokens) of a model that places images on a grid."""
    grids = []
    shifts = []
    for image, offsets in runs:
        assert image.grid is not None
        grids.append(image.grid[:, offsets])
        shifts.append(torch.where(offsets == image.grid.shape[1] - 1, image.shift, 0))
    # The last token of each image moves all that follows it in its sequence.
    steps = torch.zeros_like(is_image, dtype=torch.long)
    steps[is_image] = torch.cat(shifts)
    moved = steps.cumsum(1) - steps
    for path in getattr(kwargs.get("layout"), "paths", ()):
        path_steps = steps.view(-1)[path]
        moved.view(-1)[path] = path_steps.cumsum(0) - path_steps
    if kwargs.get("use_cache"):
        # `generate` counts on from the prompt's length. Rotary attention sees only distances, so
        # the whole prompt may be moved to end there.
        moved -= steps.sum(1, keepdim=True)

    moved = moved.repeat(len(grids[0]), 1, 1)
    moved[:, is_image] += torch.cat(grids, 1)
    plain = kwargs.get("position_ids")
    if plain is None:
        plain = torch.arange(is_image.shape[1], device=kwargs["input_ids"].device)
    elif plain.ndim == 3:
        plain = plain[0]
    return plain + moved.to(plain.device)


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
