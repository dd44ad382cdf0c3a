"""Account for every weight of a checkpoint and of the model that it was loaded into."""

import logging
from typing import Any

from rlhf.errors import UserError

logger = logging.getLogger(__name__)

SCORE_HEADS = ("score.", "classifier.", "pooler.")
_LANGUAGE_HEADS = ("lm_head.", "embed_out.", "head.", "output_projection.", "cls.", "vocab_")


class KeyReport:
    """What did not match, from the loading information of `from_pretrained`.

    Attributes:
        missing: The names of the model's weights that the checkpoint lacks.
        unused: The names of the checkpoint's weights that the model lacks.
    """

    def __init__(self, loading_info: dict[str, Any]) -> None:
        self.missing = set(loading_info["missing_keys"])
        self.unused = set(loading_info["unexpected_keys"])
        self._mismatched = sorted(loading_info["mismatched_keys"])

    def mark_loaded(self, names: dict[str, str]) -> None:
        """Note weights that were loaded afterwards: their names in the checkpoint and the model."""
        self.unused -= names.keys()
        self.missing -= set(names.values())

    def check(self, label: str, description: str, head_comes_later: bool) -> None:
        """Refuse a model that would have random weights, and warn of weights that go unused.

        Args:
            label: Names the checkpoint in messages.
            description: What it was loaded as.
            head_comes_later: Whether its head is replaced, by a new one or by an adapter's.
        """
        missing = self.missing
        unused = self.unused
        if head_comes_later:
            missing = {name for name in missing if not name.startswith(SCORE_HEADS)}
            unused = {name for name in unused if not name.startswith(_LANGUAGE_HEADS)}
        if missing:
            raise UserError(
                f"{label} is not a trained {description}: it has no weights for {min(missing)}."
            )
        if self._mismatched:
            name, stored_shape, expected_shape = self._mismatched[0]
            raise UserError(
                f"{label} does not match its config.json: {name} has the shape "
                f"{tuple(stored_shape)}, not {tuple(expected_shape)}. Correct the config."
            )
        if unused:
            logger.warning(
                "%s has %d weights that a %s does not use, such as %s. They are not trained.",
                label,
                len(unused),
                description,
                min(unused),
            )
