"""Token ids that say which image a placeholder stands for.

A model gives every image the same placeholder token. But prompts are grouped, shared in packs,
cached and fingerprinted by their ids. So each placeholder gets a negative id of its own, made of a
digest of the image's pixels and its place in the image, until the model's forward pass.
"""

import itertools
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedTokenizerBase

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
