"""Runs tests against a program that lives in another process. The exit status is the verdict.

This file is sent as text to a sandbox, with `link.py`. It forks before it reads its input, so the
program's process never holds the tests, and they are never written to a file. The tests' process
believes nothing that the program says about a comparison with one of its values.
"""

import ctypes
import io
import json
import operator
import os
import signal
import sys
import types
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from importlib import import_module
from os import _exit, getcwd
from typing import Any, NoReturn

from rlhf.sandbox.link import (
    ARITHMETIC,
    COMPARISONS,
    COPIED_TYPES,
    METHODS,
    Link,
    Mirror,
    imported,
    is_remote,
    is_standard,
    load,
)

PASSED = 70
FAILED = 71
UNUSABLE = 72  # The tests are at fault. Standard error says why.
SHADOWED = 73  # They passed, without some of the program's names that would hide their own.
SKIPPED = 74

_PR_SET_DUMPABLE = 4
_PYTEST_OPTIONS = ["-c", os.devnull, "--rootdir=.", "--noconftest"]
_PYTEST_OPTIONS += ["--assert=plain", "--capture=sys", "--tb=no", "-q"]
_PYTEST_OPTIONS += [f"-pno:{name}" for name in ("cacheprovider", "faulthandler", "doctest")]
_INTERNALS = (types.FrameType, types.CodeType, types.ModuleType)
_GENERATORS = {"random": ("getstate", "setstate"), "numpy.random": ("get_state", "set_state")}


class Seeds:
    """Keeps the two processes' global random generators in one state, for tests that seed them."""

    def __init__(self, modules: list[str]) -> None:
        self._accessors = {
            name: [getattr(import_module(name), function) for function in _GENERATORS[name]]
            for name in modules
        }
        self._agreed: dict[str, Any] = {}

    def take_changes(self) -> tuple[Any, ...]:
        changes = []
        for name, (get_state, _) in self._accessors.items():
            parts = get_state()
            state = tuple(tuple(p.tolist()) if hasattr(p, "tolist") else p for p in parts)
            if state != self._agreed.get(name):
                self._agreed[name] = state
                changes.append((name, state))
        return tuple(changes)

    def apply(self, changes: tuple[Any, ...]) -> None:
        for name, state in changes:
            self._accessors[name][1](state)
            self._agreed[name] = state


def _owner_and_attribute(target: str) -> tuple[Any, str]:
    owner, _, attribute = target.rpartition(".")
    return load("pkgutil.resolve_name")(owner), attribute


class ProgramSide(Link):
    """The link's end in the program's process. Nothing here is trusted."""

    def __init__(self, read_fd: int, write_fd: int) -> None:
        super().__init__(read_fd, write_fd, sign=-1)
        self._seeds = Seeds([])
        self._originals: dict[str, Any] = {}
        self._outputs = (io.BytesIO(), io.BytesIO())
        self._streams = [io.TextIOWrapper(o, "utf-8", write_through=True) for o in self._outputs]
        sys.stdout, sys.stderr = self._streams

    def perform(self, operation: str, *operands: Any) -> Any:
        if operation == "load":
            return self._load(*operands)
        if operands[1:] == ("__dict__",) and isinstance(operands[0], types.ModuleType):
            raise AttributeError("__dict__")  # `patch` does without it.
        return super().perform(operation, *operands)

    def _load(self, prelude: str, source: str, names: list[str], seeded: list[str]) -> Any:
        self._seeds = Seeds(seeded)
        module = sys.modules["solution"] = types.ModuleType("solution")
        module.__file__ = os.path.abspath("solution.py")
        exec(prelude, vars(module))
        exec(compile(source, "solution.py", "exec"), vars(module))
        return module, {name: getattr(module, name) for name in names if hasattr(module, name)}

    def find(self, name: str) -> Any:
        if not is_standard(name):
            return None
        try:
            return load("pkgutil.resolve_name")(name)
        except (ImportError, AttributeError, ValueError):
            return None

    def take_news(self) -> dict[str, Any]:
        news: dict[str, Any] = {"seeds": self._seeds.take_changes()}
        for name, output in zip(("stdout", "stderr"), self._outputs, strict=True):
            if not output.closed and output.tell():
                news[name] = output.getvalue().decode(errors="replace")
                output.seek(0)
                output.truncate()
        return news

    def hear(self, news: dict[str, Any]) -> None:
        self._seeds.apply(news.get("seeds", ()))
        if "folder" in news:
            os.chdir(news["folder"])
        if "variables" in news:
            os.environ.clear()
            os.environ.update(news["variables"])
        for target, is_patched, value in news.get("patches", ()):
            owner, attribute = _owner_and_attribute(target)
            original = self._originals.setdefault(target, getattr(owner, attribute, None))
            setattr(owner, attribute, value if is_patched else original)

    def hang_up(self) -> NoReturn:
        _exit(FAILED)


class TestsSide(Link):
    """The link's end in the tests' process.

    Attributes:
        has_asked: Whether the tests have used the program since this was last set to false.
    """

    def __init__(self, read_fd: int, write_fd: int, job: dict[str, Any]) -> None:
        super().__init__(read_fd, write_fd, sign=1)
        self.has_asked = False
        self._job = job
        self._errors: list[BaseException] = []
        self._arguments: set[Any] = set()
        self._seeds = Seeds([])
        self._patchable: dict[str, tuple[Any, str, Any]] = {}
        self._told: dict[str, Any] = {}

    def load_program(self, names: list[str]) -> tuple[Any, dict[str, Any]]:
        """Run the program, and return its module and those of the names that it defines."""
        job = self._job
        for target in job["patched"]:
            owner, attribute = _owner_and_attribute(target)
            self._told[target] = original = _peek(owner, attribute)
            self._patchable[target] = (owner, attribute, original)
        self._seeds = Seeds(job["seeded"])
        self._seeds.take_changes()  # The program has no generators to set yet.
        loaded = self.ask("load", job["prelude"], job["program"], names, job["seeded"])
        self.has_asked = False
        module, definitions = loaded
        return module, {name: definitions[name] for name in names if name in definitions}

    def is_programs(self, error: BaseException) -> bool:
        return any(error is other for other in self._errors)

    def ask(self, operation: str, *operands: Any) -> Any:
        self.has_asked = True
        return super().ask(operation, *operands)

    def call_method(self, remote: Any, name: str, args: tuple[Any, ...], kwargs: Any) -> Any:
        """Call a method of the program's object, unless it would judge a value of the tests'."""
        stem = name.strip("_")
        if stem == "call":
            self._arguments.update(each for each in args if type(each) in (str, int))
        if stem == "contains":
            return self._contains(remote, *args)
        if stem not in COMPARISONS and stem not in ARITHMETIC and stem[0] in "ri":
            stem = stem[1:]
        if stem not in COMPARISONS + ARITHMETIC or is_remote(args[0]):
            return super().call_method(remote, name, args, kwargs)

        plain = self._plain(remote)
        is_judgement = stem in COMPARISONS or stem == "sub"  # as in abs(result - 4) < 0.1
        if plain is None or not (is_judgement or isinstance(plain, int | float | str)):
            result = super().call_method(remote, name, args, kwargs)
            says_unequal = (stem == "eq" and result is False) or (stem == "ne" and result is True)
            if result is NotImplemented or says_unequal:
                return result
            is_opaque = is_remote(result) and not type(result).__has_plain__
            if not is_judgement and (is_opaque or type(result) is type(remote)):
                return result
            if plain is None:
                self.hang_up()
        operands = (args[0], plain) if name == f"__r{stem}__" else (plain, args[0])
        return getattr(operator, f"__{stem}__")(*operands)

    def _plain(self, remote: Any) -> Any:
        if not type(remote).__has_plain__:
            return None
        plain = self.ask("plain", remote)
        return self.hang_up() if plain is None or is_remote(plain) else plain

    def _contains(self, remote: Any, item: Any) -> bool:
        """Believe that an object holds an item if it was given that, or if it can show it."""
        was_given = is_remote(item) or (type(item) in (str, int) and item in self._arguments)
        plain = None if was_given else self._plain(remote)
        if plain is not None:
            return item in plain
        holds = bool(super().call_method(remote, "__contains__", (item,), {}))
        if holds and not was_given and item not in iter(remote):
            self.hang_up()
        return holds

    def perform(self, operation: str, *operands: Any) -> Any:
        """Let the program use what the tests gave it, but not find the tests through that."""
        target = operands[0]
        is_standard_class = isinstance(target, type) and is_standard(target.__module__)
        if not self.has_exported(target) or is_standard_class:
            self.hang_up()
        if operation == "method" and (type(operands[1]) is not str or operands[1] not in METHODS):
            self.hang_up()
        if operation.endswith("attr"):
            name = operands[1]
            if type(name) is not str or not _is_open_to_program(target, name, operation):
                raise AttributeError(name)
        return super().perform(operation, *operands)

    def export(self, value: Any) -> Any:
        name = getattr(value, "__name__", None)
        if type(name) is str:
            if isinstance(value, types.ModuleType) and is_standard(name):
                return ["named", name]
            name = f"{getattr(value, '__module__', None)}.{name}"
            if imported(name) is value:  # such as `len` or `eval`, which it has itself
                return ["named", name]
        if isinstance(value, _INTERNALS):
            self.hang_up()
        return super().export(value)

    def find(self, name: str) -> Any:
        if name in COPIED_TYPES:
            return load(name)
        kind = imported(name)
        is_error = isinstance(kind, type) and issubclass(kind, BaseException)
        # With an error of unittest's, a program could have a test skipped.
        return kind if is_error and not kind.__module__.startswith("unittest") else None

    def vet_error(self, error: BaseException, operands: tuple[Any, ...]) -> BaseException:
        """Pass on the program's error, unless it could end the tests or a loop in silence."""
        kind = type(error)
        may_stop = "StopIteration" in self._job["tests"] or operands[1:2] == ("__next__",)
        if not issubclass(kind, Exception | SystemExit):
            self.hang_up()
        if issubclass(kind, StopIteration) and not may_stop:
            self.hang_up()
        self._errors.append(error)
        return error

    def take_news(self) -> dict[str, Any]:
        news: dict[str, Any] = {"seeds": self._seeds.take_changes()}
        patches = []
        for target, (owner, attribute, original) in self._patchable.items():
            if (value := _peek(owner, attribute)) is not self._told[target]:
                self._told[target] = value
                is_patched = value is not original
                patches.append((target, is_patched, value if is_patched else None))
        if patches:
            news["patches"] = tuple(patches)
        if self._job["shares_surroundings"]:
            # The name of the current test may hold its expected value.
            variables = tuple(item for item in os.environ.items() if "PYTEST" not in item[0])
            for key, value in (("folder", getcwd()), ("variables", variables)):
                if value != self._told.get(key):
                    news[key] = self._told[key] = value
        return news

    def hear(self, news: dict[str, Any]) -> None:
        self._seeds.apply(news.get("seeds", ()))
        for name in ("stdout", "stderr"):
            if name in news:
                getattr(sys, name).write(news[name])

    def hang_up(self) -> NoReturn:
        _exit(FAILED)  # A test might swallow an exception.


def _peek(owner: Any, attribute: str) -> Any:
    """Unlike `getattr`, this gives the same object each time for a class method."""
    return vars(owner).get(attribute)


def _is_open_to_program(target: Any, name: str, operation: str) -> bool:
    if type(target).__module__.startswith("_pytest"):  # such as an `approx`, with its answer
        return False
    if name.startswith("_"):
        return operation == "getattr" and name in ("__name__", "__qualname__", "__doc__")
    if name in ("format", "format_map"):  # A template may name any attribute.
        return False
    mock = imported("unittest.mock.NonCallableMock")
    if mock and isinstance(target, mock):
        return name not in vars(mock)  # its records, its assertions and its settings
    if operation == "getattr":
        return True
    return not isinstance(target, type) and not callable(getattr(type(target), name, None))


class Solution(types.ModuleType):
    """What the tests get with `import solution`."""

    def __init__(self, remote: Any, names: list[str]) -> None:
        super().__init__("solution")
        vars(self).update(__remote__=remote, __all__=names)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__remote__, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.__remote__, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self.__remote__, name)


class Check:
    """One run of a row's tests. It is also the plugin that hands them to pytest."""

    def __init__(self, program: TestsSide, job: dict[str, Any], report_fd: int) -> None:
        self._program = program
        self._job = job
        self._report_fd = report_fd
        self._is_trial = job.get("is_trial", False)
        self._module = types.ModuleType("test_solution" if job["has_tests"] else "__main__")
        self._num_passed = 0
        self._pytest_main: Any = None

    def run(self) -> int:
        """Return the verdict, unless the process ends with it first."""
        job = self._job
        try:
            self._import_what_the_tests_need()
            is_shadowed = self._give_names()
            self._run_module()
        except BaseException as error:
            self._examine(error)
            return FAILED
        # pytest takes longer to start than most tests to run, and these could hold nothing for it.
        if job["has_tests"] or any(map(_may_be_collected, vars(self._module).items())):
            pytest = self._import_pytest()
            status = self._pytest_main(_PYTEST_OPTIONS, plugins=[self])
            if status not in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED):
                return FAILED
            if status == pytest.ExitCode.OK and not self._num_passed:
                return SKIPPED
        return SHADOWED if is_shadowed else PASSED

    def give_up(self, reason: str) -> NoReturn:
        os.write(self._report_fd, f"{' '.join(reason.split())[:300]}\n".encode(errors="replace"))
        _exit(UNUSABLE)

    def _import_what_the_tests_need(self) -> None:
        for name in self._job["imports"] if self._is_trial else ():
            import_module(name)
        # The tests' own call of a framework would look for them in a file.
        if "unittest" in self._job["tests"]:
            vars(import_module("unittest"))["main"] = lambda *args, **kwargs: None
        if "pytest" in self._job["tests"]:
            self._import_pytest()

    def _import_pytest(self) -> Any:
        try:
            import pytest
        except ImportError:
            self.give_up("need pytest, which is not installed in the sandbox")
        self._pytest_main = self._pytest_main or pytest.main
        vars(pytest)["main"] = lambda *args, **kwargs: 0
        return pytest

    def _give_names(self) -> bool:
        """Give the tests the program's names. Return whether some were kept from them."""
        job = self._job
        namespace = vars(self._module)
        namespace["__file__"] = os.path.abspath("test_solution.py")
        # The program must not supply a `math` of its own to tests that do not import it.
        for name, (module_name, attributes) in job["modules"].items():
            module = import_module(module_name)
            if all(hasattr(module, attribute) for attribute in attributes):
                namespace[name] = module
        names = [name for name in job["names"] if name not in namespace]
        remote, definitions = self._program.load_program([*names, *job["shadows"]])
        shadows = [
            name
            for name in job["shadows"]
            if name in definitions and type(definitions[name]).__name__ != "module"
        ]
        exported = [name for name in names if name in definitions and name not in job["shadows"]]
        if job.get("lets_shadow"):
            exported += shadows
        namespace |= {
            name: definitions[name] for name in (*names, *exported) if name in definitions
        }
        sys.modules["solution"] = Solution(remote, exported)
        sys.modules["test_solution"] = self._module
        return bool(shadows) and not job.get("lets_shadow")

    def _run_module(self) -> None:
        try:
            exec(compile(self._job["tests"], "test_solution.py", "exec"), vars(self._module))
        except SystemExit as error:
            if self._program.is_programs(error) or error.code not in (0, None):
                raise

    def _examine(self, error: BaseException) -> None:
        """Give up if this error would fail every program."""
        if self._program.is_programs(error):
            return
        if isinstance(error, ModuleNotFoundError) and error.name:
            self.give_up(f"import {error.name}, which is not installed in the sandbox")
        if not self._is_trial:
            return
        kind = type(error).__name__
        if kind == "FixtureLookupError":
            self.give_up(f"need the fixture {vars(error)['argname']}, which pytest lacks")
        # These come of a missing name, or of a function where a constant should be.
        may_be_programs = AssertionError | TypeError | AttributeError | NameError | SystemExit
        is_own = not self._program.has_asked and not isinstance(error, may_be_programs)
        if is_own and self._job["program"] and (kind != "Failed" or "async def" in str(error)):
            self.give_up(f"fail before they use the program, with {kind}: {error}")

    def pytest_collection(self, session: Any) -> bool:
        import pytest

        module = self._module

        class InMemory(pytest.Module):
            def _getobj(self) -> Any:
                return module

        collector = InMemory.from_parent(session, path=session.path / "test_solution.py")
        session.items = list(session.genitems(collector))
        session.testscollected = len(session.items)
        return True

    def pytest_runtest_setup(self) -> None:
        self._program.has_asked = False

    def pytest_runtest_logreport(self, report: Any) -> None:
        self._num_passed += report.when == "call" and report.passed

    def pytest_exception_interact(self, call: Any) -> None:
        if self._is_trial and call.when == "collect":
            self.give_up(f"cannot be collected by pytest: {call.excinfo.value}")
        self._examine(call.excinfo.value)
        if not self._is_trial:
            _exit(FAILED)


def _may_be_collected(item: tuple[str, Any]) -> bool:
    name, value = item
    if isinstance(value, type) and not isinstance(value, Mirror):
        return value.__module__ in ("__main__", "test_solution")
    return name.startswith("test") and callable(value) and not is_remote(value)


def _import_only_installed() -> None:
    """The program can write to the folder, and tests may well put that on their path."""
    installed = tuple(os.path.join(os.path.realpath(path), "") for path in sys.path)
    nothing = types.SimpleNamespace(find_spec=lambda *_: None)

    def hook(path: str) -> Any:
        if os.path.join(os.path.realpath(path), "").startswith(installed):
            raise ImportError  # The usual hooks take it.
        return nothing

    sys.path_importer_cache.clear()
    sys.path_hooks.insert(0, hook)


def run_check(read_job: Callable[[], dict[str, Any]], report_fd: int) -> NoReturn:
    """Start the program's process, only then read the job, and exit with the verdict."""
    request_reader, request_writer = os.pipe()
    reply_reader, reply_writer = os.pipe()
    is_program = os.fork() == 0
    nowhere = os.open(os.devnull, os.O_RDWR)
    os.dup2(nowhere, 1)
    os.dup2(nowhere, 2)
    if is_program:
        os.dup2(nowhere, 0)
        for descriptor in (request_writer, reply_reader, report_fd):
            os.close(descriptor)
        ProgramSide(request_reader, reply_writer).serve()
    os.close(request_reader)
    os.close(reply_writer)
    _import_only_installed()
    if hasattr(sys, "set_int_max_str_digits"):  # A server may have an older Python.
        sys.set_int_max_str_digits(0)
    job = read_job()
    program = TestsSide(reply_reader, request_writer, job)
    check = Check(program, job, report_fd)

    def on_overrun(*_: Any) -> None:
        if not program.has_asked:
            check.give_up("pass sandbox.timeout_seconds before they use the program")
        _exit(FAILED)

    if job.get("is_trial"):
        signal.signal(signal.SIGALRM, on_overrun)
        signal.setitimer(signal.ITIMER_REAL, job["seconds"])
    _exit(check.run())


def try_tests(job: dict[str, Any]) -> str | None:
    """Run a row's tests on two programs that must fail. Return why they are of no use, if so."""
    import tempfile

    idle = "".join(f"def {name}(*args, **kwargs): pass\n" for name in job["wanted"])
    programs = [("", "an empty program"), (idle, "a program whose functions do nothing")]
    for program, description in programs:
        reader, writer = os.pipe()
        with tempfile.TemporaryDirectory(dir=".") as folder:
            trial = job | {"program": program, "is_trial": True}
            if (child := os.fork()) == 0:
                os.chdir(folder)
                tempfile.tempdir = None
                run_check(trial.copy, writer)
            os.close(writer)
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        with open(reader) as report:
            if status == UNUSABLE:
                return report.readline().strip()
        if status in (PASSED, SHADOWED, SKIPPED):
            return f"let {description} pass"
        if status != FAILED:
            return f"end their own process, with status {status}"
    return None


def main(mode: str) -> None:
    """Check one program, or with the mode "try", try many rows' tests and print a line for each."""
    ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, 0)  # The program may not read this process's memory.
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # As an exception, a test might swallow it.
    del sys.path[0]  # The program can write to that folder, so the tests import nothing from it.
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    if mode != "try":
        run_check(lambda: json.load(sys.stdin), os.dup(2))
    jobs = json.load(sys.stdin)
    # Each trial is a fork of this process, so what is slow to import is imported once.
    if any(job["has_tests"] for job in jobs):
        with suppress(ImportError), redirect_stdout(io.StringIO()):
            import_module("pytest").main(_PYTEST_OPTIONS)
    for name in ("numpy", "unittest.mock"):
        if any(name in job["imports"] for job in jobs):
            with suppress(ImportError):
                import_module(name)
    for job in jobs:
        print(json.dumps(try_tests(job)), flush=True)
