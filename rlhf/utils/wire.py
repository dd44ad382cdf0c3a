"""Records as bytes, for another rank or a cache: their numbers as tensors, the rest as JSON.

A record is made of None, numbers, text, bytes, tensors, lists, tuples, dictionaries, and this
package's own dataclasses and named tuples. A new field of `Episode` therefore needs no code here.
"""

import json
import sys
from dataclasses import MISSING, fields, is_dataclass
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

# A shorter list takes less room as JSON than a tensor's header does.
_MIN_TENSOR_LENGTH = 16
_PACKAGE = __name__.partition(".")[0]


def encode(record: Any) -> bytes:
    """Return a record as a safetensors file, in which one tensor holds the JSON."""
    tensors: dict[str, Tensor] = {}
    outline = json.dumps(_outline(record, tensors), separators=(",", ":"))
    return safetensors.torch.save(tensors | {"outline": as_tensor(outline.encode())})


def decode(message: bytes) -> Any:
    """Return a record that equals the one that was encoded."""
    tensors = safetensors.torch.load(message)
    return _restore(json.loads(as_bytes(tensors["outline"])), tensors)


def as_tensor(data: bytes) -> Tensor:
    """Copy bytes into a tensor of uint8."""
    return torch.from_numpy(np.frombuffer(data, dtype=np.uint8).copy())


def as_bytes(tensor: Tensor) -> bytes:
    """Copy a tensor of uint8 into bytes."""
    return tensor.numpy().tobytes()


def _outline(value: Any, tensors: dict[str, Tensor]) -> Any:
    """Return a scalar as it is, and anything else as [kind, content]. Add its tensors."""

    def add(tensor: Tensor) -> str:
        name = str(len(tensors))
        tensors[name] = tensor
        return name

    def each(items: Any) -> list[Any]:
        return [_outline(item, tensors) for item in items]

    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Tensor):
        return ["tensor", add(value.detach().clone(memory_format=torch.contiguous_format))]
    if isinstance(value, bytes):
        return ["bytes", add(as_tensor(value))]
    if isinstance(value, dict):
        return ["dict", each(value.keys()), each(value.values())]
    if isinstance(value, list):
        if dtype := _common_dtype(value):
            return ["numbers", add(torch.tensor(value, dtype=dtype))]
        return ["list", each(value)]
    record_class = type(value)
    if _is_record_class(record_class):
        names = getattr(record_class, "_fields", None) or [f.name for f in fields(value)]
        values = each(getattr(value, name) for name in names)
        return ["record", record_class.__module__, record_class.__name__, values]
    if isinstance(value, tuple):
        return ["tuple", each(value)]
    raise TypeError(f"A {record_class.__name__} cannot be encoded.")


def _restore(outline: Any, tensors: dict[str, Tensor]) -> Any:
    def each(items: list[Any]) -> list[Any]:
        return [_restore(item, tensors) for item in items]

    match outline:
        case ["tensor", name]:
            return tensors[name]
        case ["bytes", name]:
            return as_bytes(tensors[name])
        case ["numbers", name]:
            return tensors[name].tolist()
        case ["dict", keys, values]:
            return dict(zip(each(keys), each(values), strict=True))
        case ["list", items]:
            return each(items)
        case ["tuple", items]:
            return tuple(each(items))
        case ["record", module, name, values]:
            return _make_record(getattr(sys.modules[module], name), each(values))
    return outline


def _make_record(record_class: Any, values: list[Any]) -> Any:
    """Fill in a record's fields, without running any code of its class."""
    if not _is_record_class(record_class):
        raise TypeError(f"{record_class} is none of the records that can be encoded.")
    if issubclass(record_class, tuple):
        return tuple.__new__(record_class, values)
    record = object.__new__(record_class)
    # A stored record may be older than its class's last fields, which then have their defaults.
    added = [field.default for field in fields(record_class)[len(values) :]]
    if MISSING in added:
        raise ValueError(f"A {record_class.__name__} lacks some of its fields.")
    for field, value in zip(fields(record_class), [*values, *added], strict=True):
        object.__setattr__(record, field.name, value)
    return record


def _is_record_class(candidate: Any) -> bool:
    is_ours = candidate.__module__.partition(".")[0] == _PACKAGE
    return is_ours and (is_dataclass(candidate) or hasattr(candidate, "_fields"))


def _common_dtype(items: list[Any]) -> torch.dtype | None:
    """Return a dtype that holds a long list exactly, or None if the list is to stay JSON."""
    if len(items) < _MIN_TENSOR_LENGTH:
        return None
    types = set(map(type, items))
    if types == {bool}:
        return torch.bool
    if types == {float}:
        return torch.float64
    if types == {int} and max(map(abs, items)) < 2**31:
        return torch.int32
    return None
