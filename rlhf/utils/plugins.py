"""Functions and classes that a config names: built in, `FILE.py:NAME` or `package.module:NAME`."""

import functools
import hashlib
import importlib
import importlib.util
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from rlhf.errors import UserError

_PROVIDED: dict[str, Any] = {}


@contextmanager
def provided(objects: dict[str, Any]) -> Iterator[None]:
    """Inside, a config may name each of them as `python:NAME`."""
    _PROVIDED.update(objects)
    try:
        yield
    finally:
        _PROVIDED.clear()


def provided_object(reference: str, key: str) -> Any:
    if reference.removeprefix("python:") not in _PROVIDED:
        raise UserError(
            f"{key}={reference} stands for an object that was passed to rlhf.fit. Pass it again, or set {key}."
        )
    return _PROVIDED[reference.removeprefix("python:")]


def load_object(reference: str, key: str) -> Any:
    """Import `reference`; `key` is the config key that named it, for messages."""
    location, _, name = reference.rpartition(":")
    if location == "python":
        return provided_object(reference, key)
    if not location or not name.isidentifier():
        raise UserError(
            f"{key}={reference} must have the form FILE.py:NAME or package.module:NAME."
        )
    path = Path(location).expanduser()
    if path.suffix == ".py" and not path.is_file():
        raise UserError(f"{key}: there is no file {path} (looked from {Path.cwd()}).")
    try:
        module = (
            _run_file(path.resolve(), path.read_bytes())
            if path.suffix == ".py"
            else importlib.import_module(location)
        )
    except Exception as error:
        raise UserError(
            f"{key}: importing {location} raised {type(error).__name__}: {error}"
        ) from error
    if not callable(getattr(module, name, None)):
        defined = [
            n
            for n, value in vars(module).items()
            if getattr(value, "__module__", None) == module.__name__
        ]
        raise UserError(
            f"{key}: {location} has no function or class {name}. It defines: {', '.join(defined)}."
        )
    return getattr(module, name)


def require_package(name: str, purpose: str) -> None:
    """For a package that only an extra installs."""
    if importlib.util.find_spec(name.replace("-", "_")) is None:
        raise UserError(f"{purpose} needs a package that is not installed: pip install {name}")


def load_named(reference: str, key: str, built_in: dict[str, Any]) -> Any:
    """As `load_object`, and `builtin:NAME` too."""
    if not reference.startswith("builtin:"):
        return load_object(reference, key)
    if reference.removeprefix("builtin:") not in built_in:
        raise UserError(
            f"{key}={reference} is not one of: {', '.join('builtin:' + name for name in built_in)}."
        )
    return built_in[reference.removeprefix("builtin:")]


@functools.cache
def _run_file(path: Path, source: bytes) -> ModuleType:
    name = f"rlhf_plugin_{hashlib.sha256(bytes(path) + source).hexdigest()[:12]}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    # As when the file is run as a script, it may import its neighbours.
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    exec(compile(source, path, "exec"), vars(module))
    return module
