"""Train each list of arguments in a JSON file, since a process costs more than a tiny run."""

import json
import sys
from pathlib import Path

import torch.distributed as dist

from tests.helpers.running import trainer_for

if __name__ == "__main__":
    for arguments in json.loads(Path(sys.argv[1]).read_text()):
        with trainer_for(arguments) as trainer:
            assert trainer.world.device.type == "cuda"
            trainer.run()
    if dist.is_initialized():
        dist.destroy_process_group()
