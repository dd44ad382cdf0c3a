import gc
import os

# Set before the libraries are imported, and inherited by every process that a test starts.
os.environ.update(
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_DISABLE_PROGRESS_BARS="1",
    DO_NOT_TRACK="1",
    WANDB_MODE="disabled",
    WANDB_ERROR_REPORTING="false",
    GLOO_SOCKET_IFNAME="lo" if os.uname().sysname == "Linux" else "lo0",
    OMP_NUM_THREADS="1",
    TOKENIZERS_PARALLELISM="false",
)

import pytest

from tests.helpers import tiny
from tests.helpers.running import Runs

gc.freeze()  # or every full collection would walk through all that the libraries have imported


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    """No test reads or fills the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RLHF_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def _own_wandb_service():
    """A test must not inherit the address of a W&B service that an earlier one has ended."""
    if "WANDB_SERVICE" in os.environ:
        import wandb

        wandb.teardown()
        os.environ.pop("WANDB_SERVICE", None)


@pytest.fixture(scope="session")
def toy(tmp_path_factory):
    """The overrides of a two-step run on a tiny Llama."""
    return tiny.toy_arguments(tmp_path_factory.mktemp("toy"))


@pytest.fixture
def runs(toy, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("RLHF_CACHE_DIR", str(tmp_path / "cache"))
    return Runs(toy, tmp_path, capsys)
