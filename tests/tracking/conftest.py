import os

import pytest
import wandb

from tests.tracking.wandb_server import WandbServer


@pytest.fixture
def wandb_server(tmp_path, monkeypatch):
    """A stand-in for W&B's API, and a wandb that knows no other host, login or setting."""
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path)
    with WandbServer() as server:
        environment = {
            "HOME": tmp_path,
            "NETRC": tmp_path / "netrc",
            "WANDB_CONFIG_DIR": tmp_path / "wandb-config",
            "WANDB_BASE_URL": server.url,
            "WANDB_ERROR_REPORTING": "false",
            "WANDB__STATS_COREWEAVE_METADATA_BASE_URL": server.url,
            "WANDB__FILE_STREAM_TRANSMIT_INTERVAL": 0.05,
            "WANDB__FILE_STREAM_RETRY_WAIT_MIN_SECONDS": 0.05,
            "WANDB__FILE_STREAM_RETRY_WAIT_MAX_SECONDS": 0.1,
            "WANDB__GRAPHQL_RETRY_WAIT_MIN_SECONDS": 0.05,
            "WANDB__GRAPHQL_RETRY_WAIT_MAX_SECONDS": 0.1,
        }
        for name, value in environment.items():
            monkeypatch.setenv(name, str(value))
        wandb.teardown()
        yield server
        wandb.teardown()
