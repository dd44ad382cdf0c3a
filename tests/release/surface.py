"""Describe the public Python API as plain data, so that two releases can be compared."""

import ast
import dataclasses
import importlib
import inspect
import pkgutil

PACKAGES = ("rlhf.algorithms", "rlhf.envs")
MODULES = ("rlhf", "rlhf.rewards.gsm8k")


def describe_api():
    """Return a description of every public name, keyed by `module:name`."""
    module_names = [*MODULES, *PACKAGES]
    for package in PACKAGES:
        path = importlib.import_module(package).__path__
        module_names += [info.name for info in pkgutil.iter_modules(path, package + ".")]
    api = {}
    for module_name in module_names:
        module = importlib.import_module(module_name)
        for name in public_names(module):
            api[f"{module_name}:{name}"] = describe(getattr(module, name))
    return api


def public_names(module):
    """Return a module's `__all__`, or else the names that it defines without an underscore."""
    if hasattr(module, "__all__"):
        return module.__all__
    names = []
    for node in ast.parse(inspect.getsource(module)).body:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            names.append(node.name)
        elif isinstance(node, ast.AnnAssign):
            names.append(node.target.id)
        elif isinstance(node, ast.Assign):
            names += [part.id for part in ast.walk(node.targets[0]) if isinstance(part, ast.Name)]
    return [name for name in names if not name.startswith("_") and name != "logger"]


def describe(value):
    if inspect.isclass(value):
        return describe_class(value)
    if inspect.isroutine(value):
        return {"parameters": describe_parameters(value)}
    if isinstance(value, dict):
        return {"keys": list(value)}
    if isinstance(value, bool | int | float | str | None):
        return {"value": value}
    return {}


def describe_class(cls):
    description = {"bases": [base.__name__ for base in cls.__mro__[1:]], "members": {}}
    if inspect.isfunction(cls.__init__) or issubclass(cls, tuple):
        description["parameters"] = describe_parameters(cls)
    if dataclasses.is_dataclass(cls):
        description["fields"] = [field.name for field in dataclasses.fields(cls)]
    for base in cls.__mro__:
        if not base.__module__.startswith("rlhf"):
            continue
        for name in vars(base):
            if name == "__call__" or not name.startswith("_"):
                member = getattr(cls, name)
                is_property = hasattr(member, "__set_name__") or inspect.isdatadescriptor(member)
                description["members"][name] = {} if is_property else describe(member)
    return description


def describe_parameters(function):
    """Return each parameter as `[name, kind]`, with its default as a third item if it has one."""
    parameters = []
    for parameter in inspect.signature(function).parameters.values():
        entry = [parameter.name, parameter.kind.name]
        if parameter.default is not parameter.empty:
            entry.append(repr(parameter.default))
        parameters.append(entry)
    return parameters
