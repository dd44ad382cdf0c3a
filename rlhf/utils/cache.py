"""Where results are kept between runs, only to save time."""

import os
from pathlib import Path


def cache_folder() -> Path:
    """Return `RLHF_CACHE_DIR`, or else `rlhf` in the user's folder of caches."""
    default = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "rlhf")
    return Path(os.environ.get("RLHF_CACHE_DIR", default))
