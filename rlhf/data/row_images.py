"""Put a row's images in their places among its messages and its tokens."""

import functools
import operator
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from rlhf.data.columns import plain_name
from rlhf.data.image_files import MORE_FRAMES, ImageError, image_source, is_stored_image, open_image
from rlhf.data.image_store import IMAGE_MARK, EncodedImage, ImageStore
from rlhf.data.messages import Content, Messages, parse_json
from rlhf.data.schemas import Fields, Loss
from rlhf.data.tables import Row

_TEXT_ALONE = "To train on a row's text alone, set data.image_column=null."


def refuse_images(content: Content, row: Fields, reason: str) -> None:
    """Refuse a row that has images. `reason` says why they cannot be shown."""
    column = _image_column(row)
    if column is not None:
        raise row.fault(f"the column {column} holds an image, but {reason} {_TEXT_ALONE}")
    if not isinstance(content, str) and any(message.get("images") for message in content):
        raise row.fault(f"a message holds an image, but {reason}")


def with_images(messages: Messages, row: Fields, store: ImageStore | None) -> Messages:
    """Return the messages with an `EncodedImage` under `images` for each mark in their text.

    A model that takes no images has no `store`.
    """
    if store is None:
        refuse_images(messages, row, "the model reads only text. Choose a vision-language model.")
        return messages
    encoded = []
    for message in _with_column_images(messages, row):
        if sources := message.get("images"):
            if message["role"] == "assistant":
                raise row.fault("an assistant's message holds an image, but a model writes text.")
            if message["content"].count(IMAGE_MARK) != len(sources):
                raise row.fault(
                    f"a message has {len(sources)} image(s), and another number of {IMAGE_MARK} "
                    "marks. Give each image either a part or a mark."
                )
            message = message | {"images": [_encode(source, row, store) for source in sources]}
        encoded.append(message)
    return encoded


def without_images(content: Any) -> Any:
    """Return text as it is, and messages with only the marks of their images."""
    if not isinstance(content, list):
        return content
    return [{key: item for key, item in message.items() if key != "images"} for message in content]


def key_placeholders(
    tokens: list[int], messages: Messages, row: Fields, store: ImageStore | None
) -> list[int]:
    """Replace the model's placeholders by the tokens of the images that `with_images` gave."""
    if store is None:
        return tokens
    images = [image for message in messages for image in message.get("images", ())]
    image_tokens = [token for image in images for token in image.tokens]
    if tokens.count(store.token_id) != len(image_tokens):
        spelling = store.tokenizer.convert_ids_to_tokens(store.token_id)
        raise row.fault(
            f"its text holds {spelling}, the model's token for an image, where it has no image. "
            "Add the image, or remove the token."
        )
    replacements = iter(image_tokens)
    return [next(replacements) if token == store.token_id else token for token in tokens]


def opened_columns(row: Fields) -> dict[str, Any]:
    """Return the columns that hold images as PIL images, which is how TRL gives a reward them."""
    image_column = _image_column(row)
    opened = {}
    for column, value in row.values.items():
        if column == image_column:
            value = parse_json(value)
        is_list = isinstance(value, list | tuple)
        sources = value if is_list else [value]
        if column == image_column or (sources and all(map(is_stored_image, sources))):
            images = [_open(source, row) for source in sources]
            opened[column] = images if is_list else images[0]
    return opened


def _image_column(row: Fields) -> str | None:
    """Return the name of the column in which this row has images, if it has any."""
    configured = row.image_column
    if configured is None:
        return None
    names = ("images", "image") if configured == "image" else (plain_name(configured),)
    columns = [column for column in row.values if plain_name(column) in names]
    if not columns and configured != "image":
        raise row.fault(
            f"there is no column {configured}. Set data.image_column to one of: "
            f"{', '.join(row.values)}."
        )
    filled = [column for column in columns if row.side_column(plain_name(column)) is not None]
    if len(filled) > 1:
        raise row.fault("it has both image and images. Set data.image_column=images, or drop one.")
    return filled[0] if filled else None


def _column_sources(row: Fields) -> list[Any]:
    column = _image_column(row)
    if column is None:
        return []
    value = parse_json(row.values[column])
    return list(value) if isinstance(value, list | tuple) else [value]


def _with_column_images(messages: Messages, row: Fields) -> Messages:
    """Give the column's images to the parts that are empty, or else to the marks in the text."""
    sources = _column_sources(row)
    if sources and not any(message.get("images") for message in messages):
        messages = _with_empty_parts(messages, len(sources), row)

    used: list[int] = []

    def fill(part: Any) -> Any:
        if part is not None and not isinstance(part, int):
            return part
        index = len(used) if part is None else part
        used.append(index)
        return sources[index] if 0 <= index < len(sources) else None

    filled = []
    for message in messages:
        if message.get("images"):
            message = message | {"images": [fill(part) for part in message["images"]]}
        filled.append(message)
    if set(used) != set(range(len(sources))):
        raise row.fault(
            f"it has {len(sources)} image(s) in its image column, and {len(used)} place(s) for "
            f'them. Give each one a part {{"type": "image"}} or an {IMAGE_MARK} mark.'
        )
    return filled


def _with_empty_parts(messages: Messages, count: int, row: Fields) -> Messages:
    """Make a part of each mark. Without marks, the images open the user's first message."""
    messages = list(messages)
    if not any(IMAGE_MARK in message["content"] for message in messages):
        roles = [message["role"] for message in messages]
        if "user" not in roles:
            raise row.fault("it has an image, and no user's message to show it in.")
        first = roles.index("user")
        content = IMAGE_MARK * count + messages[first]["content"]
        messages[first] = messages[first] | {"content": content}
    for index, message in enumerate(messages):
        if num_marks := message["content"].count(IMAGE_MARK):
            messages[index] = message | {"images": [None] * num_marks}
    return messages


def _open(source: Any, row: Fields) -> Any:
    try:
        return open_image(image_source(source), row.origin.folder)
    except ImageError as error:
        raise row.fault(f"its image {error}") from None


def _encode(source: Any, row: Fields, store: ImageStore) -> EncodedImage:
    image = _open(source, row)
    if MORE_FRAMES in image.info:
        row.notices.add(
            Loss("its image has several frames, and only the first is shown. Give each a file.")
        )
    try:
        return store.add(image, _reopener(image_source(source), row.origin), row.where)
    except ImageError as error:
        raise row.fault(f"its image {error}") from None


def _reopener(source: Any, row: Row) -> Callable[[], Any]:
    """Return a function that opens an image again. It reads the row again, rather than hold it."""
    keys = _keys_to(source, row.values)
    if row.reread is None or keys is None:
        return partial(open_image, source, row.folder)
    return partial(_open_in_row, row.reread, keys, row.folder)


def _open_in_row(reread: Callable[[], Row], keys: tuple[Any, ...], folder: Path) -> Any:
    return open_image(functools.reduce(operator.getitem, keys, reread().values), folder)


def _keys_to(target: Any, value: Any) -> tuple[Any, ...] | None:
    """Return the keys and indices that lead from a value to an object within it."""
    if value is target:
        return ()
    if isinstance(value, list):
        value = dict(enumerate(value))
    if not isinstance(value, dict):
        return None
    for key, item in value.items():
        if (rest := _keys_to(target, item)) is not None:
            return (key, *rest)
    return None
