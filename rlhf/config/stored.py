"""Read back part of a config that a run has stored."""

from collections.abc import Mapping
from typing import Any

from rlhf.config.keys import RETIRED, flatten
from rlhf.config.schema import Config


def stored_settings(stored: Mapping[str, Any], prefixes: tuple[str, ...]) -> Config:
    """Return the default config, with the stored values of the keys that start with `prefixes`.

    Other keys may need a secret or a variable that is not at hand, so they are left unread.
    """
    from rlhf.config.resolution import resolve  # A hand-written loop needs no OmegaConf.

    values = {key: value for key, value in flatten(stored).items() if key not in RETIRED}
    return resolve({key: value for key, value in values.items() if key.startswith(prefixes)})
