"""Find out within seconds whether a model or data set can be had.

The libraries that load them would retry for much longer.
"""

import functools
from pathlib import Path

from huggingface_hub import HfApi, hf_hub_url, scan_cache_dir
from huggingface_hub.errors import CacheNotFound, EntryNotFoundError

from rlhf.errors import UserError, first_line

_TIMEOUT_SECONDS = 8
_ADVICE = (
    "Check the name, the network and your login, or set model.name and data.path to local copies. "
    "+recipe=quickstart needs no data set."
)


def is_local(name: str, key: str, kind: str = "model") -> bool:
    """Tell whether something must be read from disk, and refuse it if it cannot be had at all.

    Args:
        name: A path or a hub id.
        key: The config key that gave the name, for messages.
        kind: "model" or "dataset".

    Returns:
        True for a path, and for a cached download whose hub is out of reach.
    """
    path = Path(name)
    if path.exists():
        return True
    no_such_path = f"{key}={name}: there is no such file or folder (looked from {Path.cwd()})"
    if name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise UserError(f"{no_such_path}.")

    failure = _failure(name, kind)
    if failure is None:
        return False
    if _is_cached(name, kind):
        return True
    if "/" in name and path.parent.is_dir():
        raise UserError(f"{no_such_path}, and the hub does not give it either: {failure}")
    raise UserError(
        f"{key}={name} is not a local path, and cannot be fetched from the hub: {failure}\n"
        f"{_ADVICE}"
    )


@functools.cache
def _failure(name: str, kind: str) -> str | None:
    """Return why the hub does not give a repository, or None if it does."""
    filename = "README.md" if kind == "dataset" else "config.json"
    try:
        url = hf_hub_url(name, filename, repo_type=kind)
        HfApi().get_hf_file_metadata(url=url, timeout=_TIMEOUT_SECONDS)
    except EntryNotFoundError:
        return None  # the repository answered
    except Exception as error:  # the client's errors have no common base
        return first_line(error)
    return None


def _is_cached(name: str, kind: str) -> bool:
    try:
        repos = scan_cache_dir().repos
    except CacheNotFound:
        return False
    # Of a gated repository the hub gives anyone the card and the licence.
    return any(
        not file.file_name.upper().startswith(("README", "LICENSE", "USE_POLICY", "."))
        for repo in repos
        if (repo.repo_id, repo.repo_type) == (name, kind)
        for revision in repo.revisions
        for file in revision.files
    )
