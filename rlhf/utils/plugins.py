"""Functions and classes that a config names: built in, `FILE.py:NAME` or `package.module:NAME`."""

import functools
import hashlib
import importlib
import importlib.util
import inspect
import math
import sys
import typing
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from rlhf.errors import UserError, suggest

_PLAIN = bool | int | float | str | None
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


def make_part(key: str, settings: dict[str, Any], built_in: dict[str, Any], base: type) -> Any:
    """An instance of the class `settings["name"]`; the other settings are its arguments, and gain its defaults."""
    options = dict(settings)
    name = str(options.pop("name", None))
    if ":" not in name and name not in built_in:
        raise UserError(
            f"{key}.name={name} is neither FILE.py:CLASS nor one of: {', '.join(built_in)}."
        )
    part = load_object(name, f"{key}.name") if ":" in name else built_in[name]
    if not (isinstance(part, type) and issubclass(part, base)) or inspect.isabstract(part):
        raise UserError(
            f"{key}.name={name} must be a subclass of rlhf.algorithms.{base.__name__} with a __call__."
        )
    known = inspect.signature(part, eval_str=True).parameters
    for option, value in options.items():
        if option not in known:
            listing = ", ".join(known) or "none"
            raise UserError(
                f"Unknown key {key}.{option}.{suggest(option, known)} The options of {name}: {listing}."
            )
        if not _fits(value, known[option].annotation):
            wanted = getattr(known[option].annotation, "__name__", known[option].annotation)
            raise UserError(f"{key}.{option} must be of type {wanted}, not {value!r}.")
    if missing := [
        option for option, p in known.items() if p.default is p.empty and option not in options
    ]:
        raise UserError(f"{name} has no default for {missing[0]}. Set {key}.{missing[0]}.")
    try:
        made = part(**options)
    except UserError as error:
        raise UserError(f"{key}: {error}") from error
    # The saved config then holds every option, and a resume can tell when one has changed.
    settings |= {
        k: p.default for k, p in known.items() if k not in options and _fits(p.default, _PLAIN)
    }
    return made


def _fits(value: Any, annotation: Any) -> bool:
    """Checks plain types and their unions only."""
    kinds = set(typing.get_args(annotation) or [annotation])
    if not kinds <= set(typing.get_args(_PLAIN)):
        return True
    if isinstance(value, float) and not math.isfinite(value):
        return False
    return type(value) in kinds or (type(value) is int and float in kinds)
