import pytest
import torch.distributed as dist


@pytest.fixture
def process_group():
    """Remove the group that FSDP2 makes in this process, so that no later test meets it."""
    yield
    if dist.is_initialized():
        dist.destroy_process_group()
