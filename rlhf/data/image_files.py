"""Open the images that rows hold or name. Nothing here reaches the network."""

import base64
import copy
import io
from pathlib import Path
from typing import TYPE_CHECKING, Any

import datasets
import numpy as np
from transformers.utils import is_vision_available

from rlhf.errors import UserError, first_line

if TYPE_CHECKING:
    from PIL.Image import Image

# Pillow knows more, but it hands some of them to other programs.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
# In an opened image's `info`: whether its file is an animation, or has several pages.
MORE_FRAMES = "rlhf_more_frames"


class ImageError(ValueError):
    """An image cannot be read. The text completes a sentence that names the image."""


def is_image(value: Any) -> bool:
    """Whether a value is a PIL image."""
    if not is_vision_available():
        return False
    import PIL.Image

    return isinstance(value, PIL.Image.Image)


def image_source(value: Any) -> Any:
    """Return the image, bytes or path within the objects of `datasets` and of OpenAI."""
    if isinstance(value, dict):
        return value.get("bytes") or value.get("path") or value.get("url") or value
    return value


def is_stored_image(value: Any) -> bool:
    """Whether a value is an image that a data set holds, or names on this machine, undecoded."""
    if not isinstance(value, dict) or value.keys() != {"bytes", "path"}:
        return False
    return isinstance(value["bytes"], bytes) or "://" not in str(value["path"])


def open_image(source: Any, folder: Path) -> "Image":
    """Return an image as a viewer shows it: upright, on white, and in RGB of 8 bits.

    Args:
        source: A PIL image, a file's bytes, a `data:` URI, or a path.
        folder: Where a relative path starts.
    """
    if not is_vision_available():
        raise UserError("Images need a package that is not installed: pip install pillow")
    import PIL.Image

    file = None if is_image(source) else _as_file(source, folder)
    try:
        if file is None:
            return _as_it_looks(source)
        with PIL.Image.open(file, formats=_FORMATS) as image:
            return _as_it_looks(image)
    except PIL.UnidentifiedImageError:
        raise ImageError(f"is in none of the formats {', '.join(_FORMATS)}.") from None
    except (OSError, SyntaxError, ValueError, PIL.Image.DecompressionBombError) as error:
        raise ImageError(f"cannot be read: {first_line(error)}") from None


def _as_it_looks(image: "Image") -> "Image":
    """Convert to RGB. Pillow alone would show what lies under transparency, and clip 16 bits."""
    import PIL.Image
    import PIL.ImageOps

    # The further frames of a camera's MPO file are previews of the first.
    has_more_frames = image.format != "MPO" and getattr(image, "is_animated", False)
    image = PIL.ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        levels = np.asarray(image)
        if not 0 <= levels.min() <= levels.max() < 2**16:
            raise ValueError("its values are no levels of grey. Save it with 8 or 16 bits.")
        # Wider numbers have no white of their own, so the least usual one that fits is taken.
        whites = {"F": (1, 255, 65535), "I": (255, 65535)}.get(image.mode, (65535,))
        white = next((white for white in whites if levels.max() <= white), 65535)
        grey = np.rint(levels * (255 / white))
        alpha = np.where(levels == image.info.get("transparency", -1), 0, 255)
        image = PIL.Image.fromarray(np.stack([grey, alpha], -1).astype(np.uint8))
    if image.has_transparency_data:
        drawing = image.convert("RGBA")
        image = PIL.Image.alpha_composite(PIL.Image.new("RGBA", image.size, "white"), drawing)
        if np.asarray(image).min() == 255 and np.ptp(np.asarray(drawing)[..., 3]):
            # A drawing all in white is meant for a dark ground.
            image = PIL.Image.alpha_composite(PIL.Image.new("RGBA", image.size, "black"), drawing)
    image = image.convert("RGB")
    if has_more_frames:
        image.info[MORE_FRAMES] = True
    return image


def _as_file(source: Any, folder: Path) -> Path | io.BytesIO:
    if isinstance(source, bytes):
        return io.BytesIO(source)
    if not isinstance(source, str | Path):
        raise ImageError(
            f"is of the type {type(source).__name__}. Give a PIL image, a path, a file's bytes or "
            "a data: URI."
        )
    name = str(source).removeprefix("file://")
    try:
        if name.startswith("data:"):
            return io.BytesIO(base64.b64decode(name.partition(",")[2]))
        path = folder / name
        is_file = "://" not in name and path.is_file()
    except (OSError, ValueError):
        raise ImageError("is neither a path nor a data: URI in base64.") from None
    if "://" in name:
        raise ImageError("is a URL, and no URL is fetched. Download it, and give its path.")
    if not is_file:
        raise ImageError(f"is not there: {path} is no file.")
    return path


def without_image_decoding(rows: datasets.Dataset) -> datasets.Dataset:
    """Return a data set that gives its images as they are stored, or `rows` if it has none.

    The library would otherwise fetch any URL that stands in an image's place. A data set with a
    transform is left alone, as the user's own code then asks for the decoded images.
    """
    if rows.format["type"] == "custom" or not _image_features(rows.features):
        return rows
    rows = copy.deepcopy(rows)  # the table itself is not copied
    for feature in _image_features(rows.info.features):
        feature.decode = False
    return rows


def _image_features(feature: Any) -> list[datasets.Image]:
    if isinstance(feature, datasets.Image):
        return [feature]
    if isinstance(feature, dict):
        return [image for child in feature.values() for image in _image_features(child)]
    if isinstance(feature, datasets.List | datasets.LargeList):
        return _image_features(feature.feature)
    return []
