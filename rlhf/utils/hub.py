"""Find out within seconds whether a model or data set can be had; the libraries would retry for much longer."""

import functools
from pathlib import Path

from huggingface_hub import HfApi, hf_hub_url, scan_cache_dir
from huggingface_hub.errors import CacheNotFound, EntryNotFoundError

from rlhf.errors import UserError, first_line

_ADVICE = (
    "Check the name, the network and your login, or set model.name and data.path to local copies. "
    "+recipe=quickstart needs no data set."
)


@functools.cache
def _failure(name: str, kind: str) -> str | None:
    try:
        url = hf_hub_url(name, "README.md" if kind == "dataset" else "config.json", repo_type=kind)
        HfApi().get_hf_file_metadata(url=url, timeout=8)
    except EntryNotFoundError:
        pass  # the repository answered
    except Exception as error:  # the client's errors have no common base
        return first_line(error)
    return None


def _is_cached(name: str, kind: str) -> bool:
    try:
        return any(
            repo.repo_id == name and repo.repo_type == kind for repo in scan_cache_dir().repos
        )
    except CacheNotFound:
        return False


def is_local(name: str, key: str, kind: str = "model") -> bool:
    """True for a path, or a download whose hub is out of reach; False when the hub has it; otherwise an error."""
    if Path(name).exists():
        return True
    if name.startswith((".", "/", "~")) or name.count("/") > 1 or Path(name.split("/")[0]).is_dir():
        raise UserError(
            f"{key}={name}: there is no such file or folder (looked from {Path.cwd()})."
        )
    failure = _failure(name, kind)
    if failure is not None and not _is_cached(name, kind):
        raise UserError(
            f"{key}={name} is not a local path, and cannot be fetched from the hub: {failure}\n{_ADVICE}"
        )
    return failure is not None
