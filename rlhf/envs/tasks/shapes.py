"""Pictures of two shapes, with a question that only the picture can answer."""

import itertools
import random
from typing import Any

from rlhf.errors import UserError

_COLORS = {
    "Red": (220, 30, 30),
    "Green": (30, 160, 50),
    "Blue": (30, 60, 220),
    "Yellow": (245, 220, 20),
}
_QUESTION = "Which color is at the bottom? Answer in one word."
_SIDE = 256
_ROWS = {"train": 96, "test": 120}


def shapes() -> dict[str, list[dict[str, Any]]]:
    """Make the splits. In `shuffled`, the test rows' pictures are dealt out anew at random."""
    generator = random.Random(0)
    splits = {name: _rows(count, generator) for name, count in _ROWS.items()}
    images = [row["image"] for row in splits["test"]]
    generator.shuffle(images)
    splits["shuffled"] = [
        row | {"image": image} for row, image in zip(splits["test"], images, strict=True)
    ]
    return splits


def _rows(count: int, generator: random.Random) -> list[dict[str, Any]]:
    """Every pair of colors comes equally often, so a guess is right one time in four."""
    pairs = itertools.cycle(itertools.permutations(_COLORS, 2))
    return [
        {"prompt": _QUESTION, "image": _draw(top, bottom, generator), "answer": bottom}
        for top, bottom in itertools.islice(pairs, count)
    ]


def _draw(top: str, bottom: str, generator: random.Random) -> Any:
    try:
        from PIL import Image, ImageDraw
    except ImportError:
        raise UserError(
            "builtin:shapes needs a package that is not installed: pip install pillow"
        ) from None

    image = Image.new("RGB", (_SIDE, _SIDE), "white")
    canvas = ImageDraw.Draw(image)
    half = _SIDE // 2
    for color, start in ((top, 0), (bottom, half)):
        size = generator.randint(70, 110)
        x = generator.randint(0, _SIDE - size)
        y = start + generator.randint(4, half - size - 4)
        draw_shape = generator.choice([canvas.ellipse, canvas.rectangle])
        draw_shape((x, y, x + size, y + size), fill=_COLORS[color])
    return image
