"""A folder that several ranks fill under another name, before rank 0 publishes it."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rlhf.distributed.world import World
from rlhf.errors import RunError
from rlhf.utils.files import discard, partial_name, writing


def make_partial_folder(path: Path, world: World) -> bool:
    """Make `partial_name(path)` anew, and say whether every rank sees it. All must call this."""
    folder = partial_name(path)

    def make_folder() -> str:
        token = uuid.uuid4().hex
        with writing(path):
            discard(folder)
            (folder / token).mkdir(parents=True)
        return token

    marker = folder / world.on_main(make_folder)
    is_visible = False
    with suppress(OSError):
        is_visible = marker.exists()
    is_shared = all(world.gather(is_visible))
    if world.is_main:
        discard(marker)
    return is_shared


@contextmanager
def discarding_on_failure(path: Path, world: World) -> Iterator[None]:
    """Delete `partial_name(path)` if a `RunError` is raised inside."""
    try:
        yield
    except RunError:
        if world.is_main:
            discard(partial_name(path))
        raise
