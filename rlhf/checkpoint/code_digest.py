"""Tell one reward from another, in this process or a later one.

Every object that is passed to `rlhf.fit` has the same name in the config, and a file keeps its name
when it is edited, so the config alone does not show that the reward has changed. Nor does it
when a reward model's run is extended, which puts other weights under the same name.
"""

import ast
import hashlib
import linecache
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType
from typing import Any

_CONSTANTS = (bool, int, float, str, bytes, type(None))
_MAX_DEPTH = 8
_SAMPLED_BLOCKS = 64
_BLOCK_BYTES = 4096


def code_digest(function: Any) -> str:
    """Return a digest of a callable's source and of the plain values that are bound to it.

    Comments, layout, the function's own name and the version of Python do not count. Neither does
    the content of other objects that it uses, such as a model.
    """
    description = _describe(function, _MAX_DEPTH, seen=set())
    return hashlib.sha256(repr(description).encode()).hexdigest()[:16]


def weights_digest(folder: Path) -> str:
    """Return a digest of evenly spread blocks of a model's weights, which is quick at any size."""
    digest = hashlib.sha256()
    for path in sorted(folder.glob("*.safetensors")):
        size = path.stat().st_size
        with path.open("rb") as file:
            for offset in range(0, size, max(size // _SAMPLED_BLOCKS, _BLOCK_BYTES)):
                file.seek(offset)
                digest.update(file.read(_BLOCK_BYTES))
    return digest.hexdigest()[:16]


def _describe(value: Any, depth: int, seen: set[int]) -> Any:
    if isinstance(value, _CONSTANTS):
        return value
    if isinstance(value, FunctionType):
        if id(value) in seen:
            return "function"
        seen.add(id(value))
    if depth == 0:
        return type(value).__name__
    parts = [_describe(part, depth - 1, seen) for part in _parts(value)]
    if isinstance(value, set | frozenset):
        parts.sort(key=repr)
    return [type(value).__name__, *parts]


def _parts(value: Any) -> list[Any]:
    """List the values that decide what `value` does."""
    if isinstance(value, list | tuple | set | frozenset):
        return list(value)
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, CodeType):
        return _source(value) or [value.co_code, value.co_names, *value.co_consts]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, MethodType):
        return [value.__func__, _attributes(value.__self__)]
    if isinstance(value, FunctionType):
        defaults = [value.__defaults__, value.__kwdefaults__]
        return [value.__code__, *defaults, *_closure(value), *_used_globals(value)]
    if isinstance(value, type):
        return [value.__qualname__, *_methods(value)]
    if callable(value):
        return [*_methods(type(value)), _attributes(value)]
    return []


def _source(code: CodeType) -> list[str]:
    """Return a function's parameters and statements, or nothing if its text is not to be found.

    A notebook's cells are in the line cache too. What `exec` made is not, and has only bytecode.
    """
    linecache.checkcache(code.co_filename)
    found = _functions("".join(linecache.getlines(code.co_filename)))
    matches = [body for place, body in found if place == (code.co_name, code.co_firstlineno)]
    if len(matches) != 1:  # Several lambdas may share a line.
        return []
    return [
        *code.co_varnames[: code.co_argcount + code.co_kwonlyargcount],
        *map(ast.unparse, *matches),
    ]


@lru_cache(maxsize=16)
def _functions(text: str) -> list[tuple[tuple[str, int], Sequence[ast.AST]]]:
    """List the name and first line of each function in a file, with its body."""
    found: list[tuple[tuple[str, int], Sequence[ast.AST]]] = []
    with suppress(SyntaxError):  # The file has been edited since it ran.
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.Lambda):
                found.append((("<lambda>", node.lineno), [node.body]))
            elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                found.append(((node.name, [*node.decorator_list, node][0].lineno), node.body))
    return found


def _methods(cls: type) -> list[FunctionType]:
    return [member for member in vars(cls).values() if isinstance(member, FunctionType)]


def _attributes(instance: Any) -> dict[str, Any]:
    return dict(getattr(instance, "__dict__", {}))


def _closure(function: FunctionType) -> list[Any]:
    values = []
    for cell in function.__closure__ or ():
        try:
            values.append(cell.cell_contents)
        except ValueError:  # The variable has not been assigned yet.
            continue
    return values


def _used_globals(function: FunctionType) -> list[Any]:
    """List the constants, and the functions of its own module, that a function names.

    A global list or dict is left out, since it is often a cache or a record of the calls.
    """
    used = []
    for name in _names(function.__code__):
        value = function.__globals__.get(name)
        is_helper = isinstance(value, FunctionType) and value.__globals__ is function.__globals__
        if is_helper or isinstance(value, (*_CONSTANTS, tuple, frozenset)):
            used.append(value)
    return used


def _names(code: CodeType) -> list[str]:
    names = list(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names += _names(constant)
    return names
