"""Import a user's Python file under a name by which any other process can import it too.

The file's folder becomes a package inside this module, named by its path in hexadecimal. So a
`spawn` pool can find the file's functions, and the file can import its neighbours relatively.
"""

import functools
import importlib
import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import ModuleType

__path__: list[str] = []  # makes this module a package, whose members `_FolderFinder` supplies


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
