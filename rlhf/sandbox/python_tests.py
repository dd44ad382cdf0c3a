"""Work out from the text of Python tests what they need of a program, and of the checker."""

import ast
import builtins
import symtable
import sys
import warnings
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

PROGRAM_MODULE = "solution"
# Tests may use these without importing them, as MBPP's and BigCodeBench's do.
_USUAL_MODULES = {"np": "numpy", "numpy": "numpy", "pytest": "pytest"}
_BUILTINS = {*vars(builtins), "__file__"}
# These cannot work across two processes, so a right program would fail.
_FOREIGN_PACKAGES = {"pandas", "torch", "matplotlib", "sklearn", "PIL", "runpy", "doctest"}
_FOREIGN_NAMES = {"pd", "plt", "caplog", "recwarn"}
_FOREIGN_FUNCTIONS = {
    *("inspect.getsource", "inspect.signature", "inspect.isfunction", "inspect.getfullargspec"),
    *("inspect.isgeneratorfunction", "inspect.iscoroutinefunction", "importlib.reload"),
    *("pytest.warns", "warnings.catch_warnings", "unittest.mock.patch.multiple"),
    *("dataclasses.is_dataclass", "dataclasses.asdict", "dataclasses.fields", "pickle.dumps"),
}
_FOREIGN_METHODS = {"assertWarns", "assertWarnsRegex", "assertLogs", "__annotations__", "__code__"}
_SIGNS_OF_A_CHECK = ("assert", "raise", "fail", "exit")


class BadTests(ValueError):
    """A row's tests cannot be used. The message completes a sentence about them."""


def describe_tests(source: str, entry_point: str | None) -> dict[str, Any] | None:
    """Return the checker's job, but for the program. It is None if the tests use no program.

    Its keys:
        tests: The text to run.
        has_tests: Whether it is a module of tests. Otherwise it is run as a script.
        wanted: The names that the program must define.
        names: Those, and the others that the tests get if the program defines them.
        shadows: The names, such as `abs`, by which a program could hide one of the tests' own.
        modules: For each module that they use without an import, its name and the attributes used.
        imports: The modules that they import.
        patched: The dotted names of what they may replace, outside the program.
        seeded: The modules whose random generators they may seed.
        shares_surroundings: Whether they may change the folder or the environment variables.
    """
    tree = _parse(source)
    functions = {node.name for node in tree.body if isinstance(node, ast.FunctionDef)}
    has_tests = any(_defines_test(node) for node in tree.body)
    if "check" in functions and "check" not in _globals(source)[0]:
        if entry_point:
            source += f"\ncheck({entry_point})"
            tree = _parse(source)
        elif not has_tests:
            raise BadTests(
                "define check and never call it, so every program would pass. Call it in the "
                "tests, or name the program's function in a column entry_point"
            )
    if not any(sign in source for sign in _SIGNS_OF_A_CHECK):
        raise BadTests("assert nothing")

    used, bound = _globals(source)
    meanings = _imported_names(tree)
    modules = _unimported_modules(tree, used - bound)
    meanings |= {name: module for name, (module, _) in modules.items()}
    named = _globals(entry_point)[0] & used if entry_point else set()
    wanted = (used - bound - _BUILTINS - set(modules)) | named
    _refuse_what_cannot_cross(tree, meanings, wanted)
    dotted = {*meanings.values(), *(_dotted(node, meanings) for node in _attributes(tree))}
    taken = {name.split(".")[1] for name in dotted if name.startswith(f"{PROGRAM_MODULE}.")}
    if not wanted and not taken - {"*"} and PROGRAM_MODULE not in dotted:
        wanted = {name for name in used - bound if name in _BUILTINS and name[0].islower()}
        if len(wanted) != 1:  # A task may be to write `sum`, but not `abs` for abs(sum(1, 2) - 3).
            return None
    shadows = used & _BUILTINS - bound - wanted
    if "*" in taken:
        shadows |= used & bound
    imports = sorted({*_imports(tree), *(module for module, _ in modules.values())})
    generators = [name for name in ("random", "numpy.random") if f"{name}.seed" in dotted]
    return {
        "tests": source,
        "prelude": "",
        "has_tests": has_tests,
        "wanted": sorted(wanted | taken - {"*"}),
        "names": sorted(wanted | used - _BUILTINS),
        "shadows": sorted(name for name in shadows if not name.startswith("__")),
        "modules": modules,
        "imports": imports,
        "patched": sorted(set(_patched(tree, meanings))),
        "seeded": generators,
        "shares_surroundings": any(word in source for word in ("chdir", "environ", "etenv")),
    }


def _parse(source: str) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):  # Data sets are full of "\d" and the like.
            compile(source, "test_solution.py", "exec")  # It finds more faults than the parser.
            return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise BadTests(f"are not Python: {error}") from None


def _globals(source: str) -> tuple[set[str], set[str]]:
    """Return the global names that the code reads, and those that it gives a meaning itself."""
    with warnings.catch_warnings(action="ignore"):
        tables = [top := symtable.symtable(source, "test_solution.py", "exec")]
    used, bound = set(), set()
    for table in tables:
        tables += table.get_children()
        for symbol in table.get_symbols():
            if table is top or symbol.is_global():
                if symbol.is_referenced():
                    used.add(symbol.get_name())
                if symbol.is_assigned() or symbol.is_imported():
                    bound.add(symbol.get_name())
    return used, bound


def _defines_test(node: ast.AST) -> bool:
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        return node.name.startswith("test")
    return isinstance(node, ast.ClassDef) and any(map(_defines_test, node.body))


def _attributes(tree: ast.AST) -> list[ast.Attribute]:
    return [node for node in ast.walk(tree) if isinstance(node, ast.Attribute)]


def _imported_names(tree: ast.Module) -> dict[str, str]:
    """Return the dotted name that each imported name stands for."""
    meanings = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                package = alias.name.partition(".")[0]
                meanings[alias.asname or package] = alias.name if alias.asname else package
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                name = f"{node.module}.{alias.name}"
                meanings[name if alias.name == "*" else alias.asname or alias.name] = name
    return meanings


def _dotted(node: ast.AST, meanings: dict[str, str]) -> str:
    """Return the full name of something imported, such as `os.path.exists`, or else ""."""
    if isinstance(node, ast.Attribute):
        owner = _dotted(node.value, meanings)
        return owner and f"{owner}.{node.attr}"
    return meanings.get(node.id, "") if isinstance(node, ast.Name) else ""


def _imports(node: ast.AST) -> Iterator[str]:
    """Yield the modules that are imported outside a `try`."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names if alias.name != PROGRAM_MODULE)
    elif isinstance(node, ast.ImportFrom):
        if node.level:
            raise BadTests(f"have a relative import. The program is the module {PROGRAM_MODULE}")
        if node.module != PROGRAM_MODULE:
            yield str(node.module)
    elif not isinstance(node, ast.Try | ast.expr):
        for child in ast.iter_child_nodes(node):
            yield from _imports(child)


def _unimported_modules(tree: ast.Module, free: set[str]) -> dict[str, tuple[str, list[str]]]:
    attributes = defaultdict(set)
    for node in _attributes(tree):
        if isinstance(node.value, ast.Name) and node.value.id in free:
            attributes[node.value.id].add(node.attr)
    return {
        name: (_USUAL_MODULES.get(name, name), sorted(used))
        for name, used in sorted(attributes.items())
        if name in sys.stdlib_module_names or name in _USUAL_MODULES
    }


def _patched(tree: ast.Module, meanings: dict[str, str]) -> Iterator[str]:
    for node in ast.walk(tree):
        target = ""
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            target = _dotted(node, meanings)
        elif isinstance(node, ast.Call) and node.args:
            function = node.func.attr if isinstance(node.func, ast.Attribute) else ""
            function = _dotted(node.func, meanings) or function or getattr(node.func, "id", "")
            if function.endswith(("patch.object", "setattr")) or function.endswith("mock.patch"):
                target = _patch_target(node.args, meanings, function)
        if "." in target and target.partition(".")[0] != PROGRAM_MODULE:
            yield target


def _patch_target(arguments: list[ast.expr], meanings: dict[str, str], function: str) -> str:
    match arguments:
        case [ast.Constant(str(target)), *_] if not target.startswith("__main__."):
            return target
        case [owner, ast.Constant(str(attribute)), *_] if not function.endswith("mock.patch"):
            return _dotted(owner, meanings) and f"{_dotted(owner, meanings)}.{attribute}"
    if function.endswith("mock.patch"):
        raise BadTests(f"patch {ast.unparse(arguments[0])}. Write it as '{PROGRAM_MODULE}.NAME'")
    return ""


def _refuse_what_cannot_cross(tree: ast.Module, meanings: dict[str, str], wanted: set[str]) -> None:
    found = [name for name in meanings.values() if name.partition(".")[0] in _FOREIGN_PACKAGES]
    found += sorted(wanted & _FOREIGN_NAMES)
    for node in ast.walk(tree):
        if isinstance(node, ast.Name | ast.Attribute):
            if (name := _dotted(node, meanings)) in _FOREIGN_FUNCTIONS:
                found.append(name)
            elif isinstance(node, ast.Attribute) and node.attr in _FOREIGN_METHODS:
                found.append(node.attr)
        elif isinstance(node, ast.arg) and node.arg in ("caplog", "recwarn"):
            found.append(node.arg)
        elif isinstance(node, ast.Constant) and node.value == f"{PROGRAM_MODULE}.py":
            found.append(f"the file {PROGRAM_MODULE}.py")
        elif isinstance(node, ast.ClassDef):
            for base in node.bases:
                is_bare = isinstance(base, ast.Name) and base.id in wanted
                if is_bare or _dotted(base, meanings).startswith(f"{PROGRAM_MODULE}."):
                    found.append(f"a subclass of {ast.unparse(base)}")
    if found:
        raise BadTests(f"use {found[0]}, which cannot reach a program in another process")
