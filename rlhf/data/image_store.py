"""The images of a run, and the token ids that stand for them.

A model gives every image the same placeholder token. But prompts are grouped, shared in packs,
cached and fingerprinted by their ids. So each placeholder gets a negative id of its own, made of a
digest of the image's pixels and its place in the image, until the model's forward pass.
"""

import hashlib
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from transformers import PreTrainedTokenizerBase, ProcessorMixin

from rlhf.data.image_files import ImageError
from rlhf.errors import UserError, first_line

if TYPE_CHECKING:
    from PIL.Image import Image

# Where an image stands in a message's text.
IMAGE_MARK = "<image>"
KEY_BITS = 46
MAX_IMAGE_TOKENS = 2**16


@dataclass(frozen=True)
class EncodedImage:
    """An image as a prompt holds it.

    Attributes:
        key: Tells its pixels from any others.
        placeholder: What a chat template writes for an image.
        expansion: The text that the processor puts in the placeholder's stead.
        num_tokens: How many of that text's tokens stand for the image's features.
    """

    key: int
    placeholder: str
    expansion: str
    num_tokens: int

    @property
    def tokens(self) -> list[int]:
        first = -1 - self.key * MAX_IMAGE_TOKENS
        return list(range(first, first - self.num_tokens, -1))


def locate_tokens(tokens: Any) -> tuple[Any, Any]:
    """Return the key of the image, and the place in it, for one negative id or a tensor of them."""
    number = -1 - tokens
    return number // MAX_IMAGE_TOKENS, number % MAX_IMAGE_TOKENS


def decode_with_images(
    tokenizer: PreTrainedTokenizerBase, tokens: list[int], **options: Any
) -> str:
    """Decode tokens that may hold a prompt. Each run of an image's tokens reads as one mark."""
    pieces = []
    for is_image, run in itertools.groupby(tokens, key=lambda token: token < 0):
        pieces.append(IMAGE_MARK if is_image else tokenizer.decode(list(run), **options))
    return "".join(pieces)


class _Entry(NamedTuple):
    digest: bytes
    reopen: Callable[[], "Image"]
    where: str


class ImageStore:
    """Gives each image its key and tokens, and finds it again by its key.

    Every rank checks every row at the start, so any rank can find any image.

    Args:
        tokenizer: The policy's tokenizer.
        load_processor: Loads the policy's processor. It is called at the first image.
        token_id: The model's placeholder for one of an image's features.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        load_processor: Callable[[], ProcessorMixin],
        token_id: int,
    ) -> None:
        self.tokenizer = tokenizer
        self.token_id = token_id
        self._load_processor = load_processor
        self._entries: dict[int, _Entry] = {}
        self._expansions: dict[tuple[int, int], tuple[str, int]] = {}

    @property
    def is_empty(self) -> bool:
        """Whether no row so far has had an image."""
        return not self._entries

    @cached_property
    def processor(self) -> ProcessorMixin:
        return self._load_processor()

    def add(self, image: "Image", reopen: Callable[[], "Image"], where: str) -> EncodedImage:
        """Note an image, which `reopen` can read again. `where` names its row."""
        expansion, num_tokens = self._expansion(image)
        digest = _digest(image)
        key = int.from_bytes(digest[:8]) % 2**KEY_BITS
        entry = _Entry(digest, reopen, where)
        # Two digests may begin alike, and the later image then takes the next free key.
        while self._entries.setdefault(key, entry).digest != digest:
            key += 1
        return EncodedImage(key, self.processor.image_token, expansion, num_tokens)

    def model_inputs(self, key: int) -> dict[str, Any]:
        """Return the processor's tensors for a text that is nothing but this image."""
        entry = self._entries[key]
        try:
            image = entry.reopen()
        except ImageError as error:
            raise UserError(f"{entry.where}: its image {error}") from None
        if _digest(image) != entry.digest:
            raise UserError(
                f"{entry.where}: its image has changed since the run began. Put it back. Data that "
                "is transformed at random must be transformed once, before the run."
            )
        return dict(self._process(image, return_tensors="pt"))

    def _expansion(self, image: "Image") -> tuple[str, int]:
        """Return the text that stands for an image of this size, and its number of placeholders."""
        if image.size not in self._expansions:
            try:
                encoded = self._process(image, return_text_replacement_offsets=True)
                expansion = encoded["text_replacement_offsets"][0][0]["replacement"]
            except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
                raise ImageError(f"is refused by the processor: {first_line(error)}") from None
            num_tokens = list(encoded["input_ids"][0]).count(self.token_id)
            if not 0 < num_tokens <= MAX_IMAGE_TOKENS:
                raise ImageError(
                    f"takes {num_tokens} tokens, and must take from 1 to {MAX_IMAGE_TOKENS}."
                )
            self._expansions[image.size] = expansion, num_tokens
        return self._expansions[image.size]

    def _process(self, image: "Image", **options: Any) -> Any:
        text = [self.processor.image_token]
        return self.processor(images=[[image]], text=text, add_special_tokens=False, **options)


def _digest(image: "Image") -> bytes:
    return hashlib.sha256(str(image.size).encode() + image.tobytes()).digest()
