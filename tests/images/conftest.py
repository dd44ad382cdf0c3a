import functools

import pytest

from tests.helpers.vision import save_vision_family


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Return the folder of a family's tiny checkpoint, which is made once."""
    return functools.cache(lambda name: save_vision_family(name, tmp_path_factory.mktemp(name)))
