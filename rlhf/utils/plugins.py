"""Functions and classes that a config names: built in, `FILE.py:NAME` or `package.module:NAME`.

The file's folder becomes a package inside this module, named by its path in hexadecimal. So a
`spawn` pool can find the file's functions, and the file can import its neighbours relatively.
"""

import functools
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable, Mapping
from functools import partial
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import MappingProxyType, ModuleType
from typing import Any

from rlhf.errors import UserError
from rlhf.utils.process_state import call_keeping_settings

__path__: list[str] = []  # makes this module a package, whose members `_FolderFinder` supplies

# What was passed to `rlhf.fit`, by the `python:NAME` with which the stored config names it.
Objects = Mapping[str, Any]
NO_OBJECTS: Objects = MappingProxyType({})


class _FolderFinder:
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        parent, _, encoded_folder = name.rpartition(".")
        if parent != __name__:
            return None
        spec = ModuleSpec(name, loader=None, is_package=True)
        spec.submodule_search_locations = [os.fsdecode(bytes.fromhex(encoded_folder))]
        return spec


sys.meta_path.append(_FolderFinder())


def import_file(path: Path) -> ModuleType:
    """Return the module of a file, which is run again only if its text has changed."""
    path = path.resolve()
    module = _run_file(path, path.read_bytes())
    sys.modules[module.__name__] = module
    return module


@functools.cache
def _run_file(path: Path, source: bytes) -> ModuleType:
    package = importlib.import_module(f"{__name__}.{bytes(path.parent).hex()}")
    name = f"{package.__name__}.{path.stem.replace('.', '_')}"
    spec = importlib.util.spec_from_file_location(
        name, path, loader=SourceFileLoader(name, str(path))
    )
    assert spec is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module
    # As when the file is run as a script, it may import its neighbours by their bare names.
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    exec(compile(source, path, "exec"), vars(module))
    return module


def given_object(reference: str, key: str, objects: Objects) -> Any:
    """Return the object that `python:NAME` stands for."""
    if reference not in objects:
        raise UserError(
            f"{key}={reference} stands for an object that was passed to rlhf.fit. "
            f"Pass it again, or set {key}."
        )
    return objects[reference]


def load_module(location: str, key: str) -> ModuleType:
    """Import `FILE.py` or `package.module`. `key` is the config key that named it."""
    path = Path(location).expanduser()
    if path.suffix != ".py":
        load = partial(importlib.import_module, location)
    elif path.is_file():
        load = partial(import_file, path)
    else:
        raise UserError(f"{key}: there is no file {path} (looked from {Path.cwd()}).")
    try:
        return call_keeping_settings(load)
    except KeyboardInterrupt:
        raise
    except SystemExit as error:
        raise UserError(
            f"{key}: importing {location} tried to exit with {error.code!r}. "
            'Put its script part under `if __name__ == "__main__":`.'
        ) from error
    except BaseException as error:
        raise UserError(
            f"{key}: importing {location} raised {type(error).__name__}: {error}"
        ) from error


def load_object(
    reference: str,
    key: str,
    objects: Objects = NO_OBJECTS,
    is_usable: Callable[[Any], bool] = callable,
) -> Any:
    """Import the function or class that `reference` names. `key` is the config key that gave it."""
    location, _, name = reference.rpartition(":")
    if location == "python":
        return given_object(reference, key, objects)
    if not location or not name.isidentifier():
        raise UserError(
            f"{key}={reference} must have the form FILE.py:NAME or package.module:NAME."
        )
    module = load_module(location, key)
    if not is_usable(getattr(module, name, None)):
        defined = [
            defined_name
            for defined_name, value in vars(module).items()
            if getattr(value, "__module__", None) == module.__name__
        ]
        raise UserError(
            f"{key}: {location} has no function or class {name}. It defines: {', '.join(defined)}."
        )
    return getattr(module, name)


def load_named(
    reference: str, key: str, built_in: dict[str, Any], objects: Objects = NO_OBJECTS
) -> Any:
    """Do as `load_object` does, and also look up `builtin:NAME` in `built_in`."""
    if not reference.startswith("builtin:"):
        return load_object(reference, key, objects)
    name = reference.removeprefix("builtin:")
    if name not in built_in:
        choices = ", ".join(f"builtin:{choice}" for choice in built_in)
        raise UserError(f"{key}={reference} is not one of: {choices}.")
    return built_in[name]


def require_package(name: str, purpose: str) -> None:
    """Refuse to go on without a package that only an extra installs."""
    if importlib.util.find_spec(name.replace("-", "_")) is None:
        raise UserError(f"{purpose} needs a package that is not installed: pip install {name}")
