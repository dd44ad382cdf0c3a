"""Match the names of a checkpoint's weights with those of today's model.

Release 0.1 loaded some multimodal checkpoints as their language model alone, and trained the
encoders of others, although text never changed them.
"""

import re
from collections.abc import Iterable

_WRAPPERS = re.compile(r"(?<![^.])(language_model|model)\.")
_ENCODERS = re.compile(
    r"\.(vision_tower|audio_tower|multi_modal_projector|embed_vision|embed_audio|visual)\."
)


def plain_name(name: str) -> str:
    """Return a name without the levels that differ between the classes of one family."""
    return _WRAPPERS.sub("", name)


class StoredNames:
    """Translates the names in a checkpoint into the `current` names of the model's parameters."""

    def __init__(self, current: Iterable[str]) -> None:
        self._current = set(current)
        self._by_plain_name = {plain_name(name): name for name in self._current}

    def find(self, stored: str) -> str | None:
        """Return the current name of a stored weight, or None if the model has no such weight."""
        if stored in self._current:
            return stored
        return self._by_plain_name.get(plain_name(stored))

    def is_obsolete(self, stored: str) -> bool:
        """Whether a stored weight belongs to an encoder that is now frozen."""
        return self.find(stored) is None and _ENCODERS.search(f".{stored}") is not None


def adapted_paths(stored: Iterable[str], role: str) -> frozenset[str]:
    """Return the plain names of the modules that have an adapter, from a checkpoint's names."""
    names = (name.removeprefix(f"{role}.") for name in stored if name.startswith(f"{role}."))
    return frozenset(plain_name(name.split(".lora_A.")[0]) for name in names if ".lora_A." in name)
