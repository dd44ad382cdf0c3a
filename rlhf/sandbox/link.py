"""Lets two processes use each other's objects, by lines of JSON over a pair of pipes.

This file is sent as text to a sandbox, so it imports nothing of ours. Objects cross in three ways:

- A value, such as a number, a tuple or a date, is copied.
- A list, a dict, a set or an array is copied too, and the copies are kept equal for as long as both
  processes hold theirs.
- Any other object stays where it is. The other process gets an instance of a `Mirror` of its class,
  which asks for everything that is done to it.

Whatever a message says, decoding it makes only standard types and mirrors.
"""

import operator
import sys
import threading
import types
from collections.abc import Callable
from importlib import import_module
from itertools import chain
from json import dumps, loads
from typing import Any, NoReturn

_BITWISE = ("and", "or", "xor", "lshift", "rshift")
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
ARITHMETIC = ("add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "pow", *_BITWISE)
_OTHER_METHODS = """call repr str format hash bool len iter next reversed contains getitem setitem
    delitem enter exit int float index round abs neg pos invert fspath"""
METHODS = {f"__{name}__" for name in (*COMPARISONS, *_OTHER_METHODS.split())}
METHODS |= {f"__{side}{name}__" for name in ARITHMETIC for side in ("", "r", "i")}
_FORWARDED_DUNDERS = ("__name__", "__qualname__", "__doc__", "__dict__")


def _reduced(value: Any) -> Any:
    return value.__reduce__()[1]


# Each type, with the arguments that make a value of it again.
_VALUES: dict[str, Callable[[Any], Any]] = {
    "builtins.complex": lambda value: (value.real, value.imag),
    "builtins.range": _reduced,
    "builtins.slice": _reduced,
    "decimal.Decimal": _reduced,
    "fractions.Fraction": _reduced,
    "datetime.date": _reduced,
    "datetime.time": _reduced,
    "datetime.datetime": _reduced,
    "datetime.timedelta": _reduced,
    "datetime.timezone": _reduced,
    "zoneinfo.ZoneInfo": lambda value: (value.key,),
    "pathlib.PosixPath": lambda value: (str(value),),
    "uuid.UUID": lambda value: (str(value),),
}
# Each type, with the arguments that make an empty one.
_CONTAINERS: dict[str, Callable[[Any], Any]] = {
    "builtins.list": lambda _: (),
    "builtins.dict": lambda _: (),
    "builtins.set": lambda _: (),
    "builtins.bytearray": lambda _: (),
    "collections.Counter": lambda _: (),
    "collections.OrderedDict": lambda _: (),
    "collections.defaultdict": lambda value: (value.default_factory,),
    "collections.deque": lambda value: ((), value.maxlen),
    "numpy.ndarray": lambda value: (value.shape, value.dtype.str),
}
_SIMPLE_TYPES = ("bool", "int", "float", "str", "bytes", "tuple", "frozenset", "object")
COPIED_TYPES = {*_VALUES, *_CONTAINERS, *(f"builtins.{name}" for name in _SIMPLE_TYPES)}
# How an instance of a subclass gives the plain value that it holds.
_PLAIN: dict[str, Callable[[Any], Any]] = {
    "builtins.int": int.__int__,
    "builtins.float": float.__float__,
    "builtins.str": str.__str__,
    "builtins.tuple": tuple,
    "builtins.list": list,
    "builtins.dict": dict,
    "builtins.set": set,
    "builtins.frozenset": frozenset,
    "builtins.dict_keys": set,
    "builtins.dict_items": set,
    "builtins.mappingproxy": dict,
    "collections.UserList": list,
    "collections.abc.Mapping": dict,
}
_UNNAMED_TYPES = {"builtins.generator": types.GeneratorType, "builtins.NoneType": type(None)}
_JSON_TYPES = (type(None), bool, float, str)


def name_of(kind: Any) -> str:
    """Return the public name of a class. Some Pythons define `Path` in `pathlib._local`."""
    return f"{str(kind.__module__).partition('._')[0]}.{kind.__name__}"


def is_standard(name: str) -> bool:
    package = name.partition(".")[0]
    return package in sys.stdlib_module_names or package == "numpy"


def imported(name: str) -> Any:
    """Return what a dotted name means, if its module has been imported, or else None."""
    module, _, attribute = name.rpartition(".")
    if not is_standard(name) or module not in sys.modules:
        return None
    return _UNNAMED_TYPES.get(name) or vars(sys.modules[module]).get(attribute)


def load(name: str) -> Any:
    module, _, attribute = name.rpartition(".")
    return getattr(import_module(module), attribute)


def _is_dunder(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


class Mirror(type):
    """Stands for a class of the other process, and its instances for that class's."""

    __link__: "Link"
    __standard__: str | None  # the standard class that `isinstance` takes its instances for
    __has_plain__: bool  # whether they hold a plain value, as a named tuple does

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls.__link__.ask("method", cls, "__call__", args, kwargs)

    def __getattr__(cls, name: str) -> Any:
        if _is_dunder(name):
            raise AttributeError(name)
        return cls.__link__.ask("getattr", cls, name)

    def __setattr__(cls, name: str, value: Any) -> None:
        cls.__link__.ask("setattr", cls, name, value)

    def __delattr__(cls, name: str) -> None:
        cls.__link__.ask("delattr", cls, name)

    def __iter__(cls) -> Any:  # as an Enum has it
        return cls.__link__.ask("method", cls, "__iter__", (), {})

    def __getitem__(cls, key: Any) -> Any:
        return cls.__link__.ask("method", cls, "__getitem__", (key,), {})


def is_remote(value: Any) -> bool:
    return isinstance(type(value), Mirror)


class _Attributes:
    """The methods that every mirror has."""

    def __getattribute__(self: Any, name: str) -> Any:
        mirror = type(self)
        if name == "__class__" and not _is_error(mirror):
            standard = imported(mirror.__standard__ or "")
            return standard if isinstance(standard, type) else mirror
        # Libraries probe for hooks, such as NumPy's raw pointers.
        if (_is_dunder(name) and name not in _FORWARDED_DUNDERS) or name == "with_traceback":
            return object.__getattribute__(self, name)
        return mirror.__link__.ask("getattr", self, name)

    def __setattr__(self: Any, name: str, value: Any) -> None:
        if not _is_dunder(name):
            type(self).__link__.ask("setattr", self, name, value)

    def __delattr__(self: Any, name: str) -> None:
        type(self).__link__.ask("delattr", self, name)


def _method(name: str) -> Callable[..., Any]:
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return type(self).__link__.call_method(self, name, args, kwargs)

    return method


def _bind(function: Any, instance: Any, owner: Any = None) -> Any:
    return function if instance is None else types.MethodType(function, instance)


def _items(container: Any) -> list[Any]:
    if isinstance(container, dict):
        return list(chain.from_iterable(container.items()))
    return [container.tobytes()] if hasattr(container, "dtype") else list(container)


def _fill(container: Any, items: list[Any]) -> None:
    if hasattr(container, "dtype"):
        flat = load("numpy.frombuffer")(items[0], container.dtype)
        container[...] = flat.reshape(container.shape)
        return
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(items[::2], items[1::2], strict=True):
            container[key] = value
    elif isinstance(container, set):
        container.update(items)
    else:
        container.extend(items)


class _Shared:
    """A container that both processes have, with its items as they last agreed on them."""

    def __init__(self, container: Any) -> None:
        self.container = container
        self.items: list[Any] = []

    def has_changed(self) -> bool:
        items = _items(self.container)
        if hasattr(self.container, "dtype"):
            return items != self.items
        return len(items) != len(self.items) or not all(map(operator.is_, items, self.items))

    def references(self) -> int:
        return sys.getrefcount(self.container)


_UNUSED = _Shared([]).references()


class Link:
    """One end of the pipes. A subclass says what its process will do and believe.

    Args:
        sign: 1 at one end and -1 at the other, so that they number containers apart.
    """

    def __init__(self, read_fd: int, write_fd: int, sign: int) -> None:
        self._reader = open(read_fd, "rb")  # noqa: SIM115
        self._writer = open(write_fd, "wb")  # noqa: SIM115
        self._lock = threading.RLock()
        self._sign = sign
        self._last_number = 0
        self._is_decoding = False
        self._shared: dict[int, _Shared] = {}
        self._number_by_id: dict[int, int] = {}
        self._exported: dict[int, Any] = {}  # our objects, by their handles
        self._handle_by_id: dict[int, int] = {}
        self._remotes: dict[int, Any] = {}  # what stands for theirs, by their handles
        self._their_handle_by_id: dict[int, int] = {}

    def ask(self, operation: str, *operands: Any) -> Any:
        """Have the other process do something, and return the result or raise what it raised."""
        with self._lock:
            self._send(operation, operands)
            while (message := self._receive())[0] not in ("result", "error"):
                self._answer(*message)
        kind, content = message
        if kind == "error":
            raise self.vet_error(content, operands)
        return content

    def serve(self) -> NoReturn:
        while True:
            self._answer(*self._receive())

    def call_method(self, remote: Any, name: str, args: tuple[Any, ...], kwargs: Any) -> Any:
        return self.ask("method", remote, name, args, kwargs)

    def perform(self, operation: str, *operands: Any) -> Any:
        """Do what the other process asks for."""
        if operation == "method":
            target, name, args, kwargs = operands
            if name == "__call__":
                return target(*args, **kwargs)
            # A mock keeps its methods in its class as objects, which do not bind.
            owner = next(base for base in type(target).__mro__ if name in vars(base))
            method = vars(owner)[name]
            if hasattr(type(method), "__get__"):
                method = method.__get__(target, type(target))
            return method(*args, **kwargs)
        if operation == "plain":
            names = [name_of(base) for base in type(operands[0]).__mro__]
            return next(_PLAIN[name] for name in names if name in _PLAIN)(operands[0])
        if operation == "await":
            return load("asyncio.run")(operands[0])
        functions: dict[str, Any] = {"getattr": getattr, "setattr": setattr, "delattr": delattr}
        return functions[operation](*operands)

    def has_exported(self, value: Any) -> bool:
        return id(value) in self._handle_by_id

    def vet_error(self, error: BaseException, operands: tuple[Any, ...]) -> BaseException:
        return error

    def find(self, name: str) -> Any:
        """Return this process's own class or function of a name, or None to use a mirror."""
        raise NotImplementedError

    def export(self, value: Any) -> Any:
        """Spell an object that cannot be copied."""
        return ["object", self._handle(value), self._encode_class(type(value))]

    def take_news(self) -> dict[str, Any]:
        """Return what has changed in this process that the other must know, such as its output."""
        raise NotImplementedError

    def hear(self, news: dict[str, Any]) -> None:
        raise NotImplementedError

    def hang_up(self) -> NoReturn:
        """End this process, since the other has exited or talks nonsense."""
        raise NotImplementedError

    def _answer(self, operation: str, operands: tuple[Any, ...]) -> None:
        try:
            reply = ("result", self.perform(operation, *operands))
        except BaseException as error:
            reply = ("error", error)
        self._send(*reply)

    def _send(self, kind: str, content: Any) -> None:
        try:
            changes, forgotten = ([], []) if self._is_decoding else self._review_containers()
            news = tuple(self.take_news().items())
            line = dumps([kind, changes, self._encode((news, content)), forgotten])
            self._writer.write(line.encode() + b"\n")
            self._writer.flush()
        except Exception:
            self.hang_up()

    def _receive(self) -> tuple[str, Any]:
        # To put an object into a set is to ask for its hash, in the middle of a message.
        was_decoding, self._is_decoding = self._is_decoding, True
        try:
            kind, changes, spelling, forgotten = loads(self._reader.readline())
            for number, items in changes:
                self._refill(self._shared[number], items)
            news, content = self._decode(spelling)
            for number in forgotten:
                self._forget(number)
            self.hear(dict(news))
        except Exception:
            self.hang_up()
        self._is_decoding = was_decoding
        return kind, content

    def _review_containers(self) -> tuple[list[Any], list[int]]:
        """Return the new items of those that have changed, and those that nothing holds now."""
        changes = [
            [number, self._encode_items(shared)]
            for number, shared in list(self._shared.items())
            if shared.has_changed()
        ]
        forgotten = []
        for number in list(self._shared):  # An outer one comes first, and lets go of its items.
            if self._shared[number].references() <= _UNUSED:
                self._forget(number)
                forgotten.append(number)
        return changes, forgotten

    def _share(self, number: int, container: Any) -> _Shared:
        self._shared[number] = _Shared(container)
        self._number_by_id[id(container)] = number
        return self._shared[number]

    def _forget(self, number: int) -> None:
        del self._number_by_id[id(self._shared.pop(number).container)]

    def _encode_items(self, shared: _Shared) -> list[Any]:
        shared.items = _items(shared.container)
        return list(map(self._encode, shared.items))

    def _refill(self, shared: _Shared, spellings: list[Any]) -> None:
        _fill(shared.container, list(map(self._decode, spellings)))
        shared.items = _items(shared.container)

    def _handle(self, value: Any) -> int:
        handle = self._handle_by_id.setdefault(id(value), len(self._exported))
        self._exported[handle] = value
        return handle

    def _encode(self, value: Any) -> Any:
        """Spell a value for JSON. What is no scalar becomes a list that begins with its kind."""
        kind = type(value)
        if kind is int:
            return value if value.bit_length() < 64 else ["int", hex(value)]
        if kind in _JSON_TYPES:
            return value
        if kind is tuple or kind is frozenset:
            return [kind.__name__, *map(self._encode, value)]
        if kind is bytes:
            return ["bytes", value.hex()]
        if value is NotImplemented:
            return ["NotImplemented"]
        if kind is types.TracebackType:
            return None
        if id(value) in self._their_handle_by_id:
            return ["yours", self._their_handle_by_id[id(value)]]
        if id(value) in self._number_by_id:
            return ["shared", self._number_by_id[id(value)]]
        name = name_of(kind)
        if name in _VALUES:
            return ["value", name, self._encode(_VALUES[name](value))]
        is_numpy = name.startswith("numpy.") and hasattr(kind, "dtype")
        if name in _CONTAINERS and not (is_numpy and value.dtype.kind in "OV"):
            self._last_number = number = self._last_number + self._sign
            arguments = self._encode(_CONTAINERS[name](value))
            items = self._encode_items(self._share(number, value))
            return ["container", name, number, arguments, items]
        if is_numpy and name != "numpy.ndarray" and value.shape == ():
            if value.dtype.kind in "biufc":
                return ["scalar", value.dtype.str, value.tobytes().hex()]
            return self._encode(value.item())
        if issubclass(kind, type):
            return self._encode_class(value)
        if issubclass(kind, BaseException):
            fields = {key: getattr(value, key, None) for key in ("code", "value", "filename")}
            state = (value.args, tuple((fields | vars(value)).items()))
            return ["error", self._handle(value), self._encode_class(kind), self._encode(state)]
        if kind is types.CoroutineType:
            return ["coroutine", self._handle(value)]
        return self.export(value)

    def _encode_class(self, kind: type) -> list[Any]:
        if id(kind) in self._their_handle_by_id:
            return ["yours", self._their_handle_by_id[id(kind)]]
        if id(kind) in self._handle_by_id:
            return ["class", self._handle_by_id[id(kind)]]
        bases = [self._encode_class(base) for base in kind.__bases__ if base is not object]
        defined: dict[str, Any] = {}
        for base in reversed(kind.__mro__[:-1]):
            defined |= {name: vars(base)[name] for name in METHODS if name in vars(base)}
        methods = [name for name, method in defined.items() if method is not None]
        names = [name_of(base) for base in kind.__mro__]
        has_plain = any(name in _PLAIN for name in names)
        standard = names[0]
        if has_plain:
            standard = next(name for name in names if is_standard(name))
        doc = kind.__doc__ if isinstance(kind.__doc__, str) else None
        return ["class", self._handle(kind), names[0], bases, methods, standard, has_plain, doc]

    def _decode(self, spelling: Any) -> Any:
        if type(spelling) is int or type(spelling) in _JSON_TYPES:
            return spelling
        match spelling:
            case ["tuple", *items]:
                return tuple(map(self._decode, items))
            case ["frozenset", *items]:
                return frozenset(map(self._decode, items))
            case ["int", digits]:
                return int(digits, 16)
            case ["bytes", digits]:
                return bytes.fromhex(digits)
            case ["NotImplemented"]:
                return NotImplemented
            case ["yours", handle]:
                return self._exported[handle]
            case ["shared", number]:
                return self._shared[number].container
            case ["value", name, arguments] if name in _VALUES:
                return load(name)(*self._decode(arguments))
            case ["container", name, number, arguments, items] if name in _CONTAINERS:
                # Given a buffer, an array could be made of raw pointers.
                shared = self._share(number, load(name)(*self._decode(arguments)[:2]))
                self._refill(shared, items)
                return shared.container
            case ["scalar", dtype, digits]:
                return load("numpy.frombuffer")(bytes.fromhex(digits), dtype)[0]
            case ["named", name] if (found := self.find(name)) is not None:
                return found
            case ["class", *_]:
                mirror = self._decode_class(spelling)
                return self._own_class(mirror) or mirror
            case ["object", handle, kind]:
                return self._stand_in(handle, self._decode_class(kind))
            case ["error", handle, kind, state]:
                return self._decode_error(handle, self._decode_class(kind), *self._decode(state))
            case ["coroutine", handle]:
                return self._await(self._stand_in(handle, self._mirror("coroutine", (), [])))
        raise ValueError("The message cannot be read.")

    def _decode_class(self, spelling: list[Any]) -> Mirror:
        _, handle, *description = spelling
        if description:
            name, base_spellings, methods, standard, has_plain, doc = description
            bases = [self._decode_class(base) for base in base_spellings]
            # Only as a subclass of our own error can an error be raised and caught.
            own_error = [own for own in [self.find(name)] if _is_error(own)]
            mirror = self._mirror(name, (*bases, *own_error), methods, standard, has_plain, doc)
            self._remember(handle, mirror)
        return self._remotes[handle]

    def _mirror(
        self,
        name: str,
        bases: tuple[type, ...],
        methods: list[str],
        standard: str | None = None,
        has_plain: bool = False,
        doc: str | None = None,
    ) -> Mirror:
        module, _, short_name = name.rpartition(".")
        namespace: dict[str, Any] = {"__module__": module, "__doc__": doc, "__link__": self}
        for method in METHODS.intersection([*methods, "__repr__", "__str__"]):
            namespace[method] = _method(method)
        for method in ("__getattribute__", "__setattr__", "__delattr__"):
            namespace[method] = vars(_Attributes)[method]
        if name == "builtins.function":
            namespace["__get__"] = _bind
        # `inspect` would look for the code of whatever passes for a function.
        namespace["__standard__"] = None if "__call__" in methods else standard
        namespace["__has_plain__"] = has_plain
        return Mirror(short_name, bases, namespace)

    def _own_class(self, mirror: Mirror) -> Any:
        return self.find(name_of(mirror))

    def _stand_in(self, handle: int, mirror: Any, *args: Any) -> Any:
        if handle not in self._remotes:
            self._remember(handle, mirror.__new__(mirror, *args))
        return self._remotes[handle]

    def _remember(self, handle: int, remote: Any) -> None:
        self._remotes[handle] = remote
        self._their_handle_by_id[id(remote)] = handle

    def _decode_error(self, handle: int, mirror: Mirror, args: Any, fields: Any) -> Any:
        kind = self._own_class(mirror)
        if not _is_error(kind):
            return self._stand_in(handle, mirror, *args)
        error = kind.__new__(kind, *args)  # Some constructors want more than they keep.
        error.args = args
        for name, value in fields:
            if value is not None and not name.startswith("_"):
                setattr(error, name, value)
        return error

    async def _await(self, coroutine: Any) -> Any:
        return self.ask("await", coroutine)


def _is_error(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, BaseException)
