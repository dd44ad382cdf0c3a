"""Every public name of `rlhf.algorithms` has an example, and the examples are right."""

import doctest
import importlib
import inspect
import pkgutil

import pytest
import torch

from rlhf import algorithms


def public_objects():
    for info in pkgutil.iter_modules(algorithms.__path__, "rlhf.algorithms."):
        module = importlib.import_module(info.name)
        for name, value in vars(module).items():
            if not name.startswith("_") and getattr(value, "__module__", None) == info.name:
                yield value


@pytest.mark.parametrize("public", list(public_objects()), ids=lambda value: value.__name__)
def test_the_examples_of_a_public_name_give_what_they_show(public):
    # The package's docstring promises these names to the reader of an example.
    names = {name: getattr(algorithms, name) for name in algorithms.__all__}
    names |= {"torch": torch, public.__name__: public}
    runner = doctest.DocTestRunner()
    for test in doctest.DocTestFinder().find(public, module=inspect.getmodule(public), globs=names):
        runner.run(test)
    assert runner.tries > 0
    assert runner.failures == 0
