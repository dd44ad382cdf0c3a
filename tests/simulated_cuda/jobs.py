"""Train each list of arguments in a JSON file, since a process costs more than a tiny run."""

import json
import sys
from contextlib import nullcontext
from pathlib import Path

import torch
import torch.distributed as dist

from tests.helpers.running import trainer_for
from tests.simulated_cuda.runtime import as_a_t4

OVERFLOWING_SCALE = 2.0**23

if __name__ == "__main__":
    for arguments in json.loads(Path(sys.argv[1]).read_text()):
        # On the usual card, no job leaves its precision open.
        card = as_a_t4() if "model.precision=auto" in arguments else nullcontext()
        with card, trainer_for(arguments) as trainer:
            assert trainer.world.device.type == "cuda"
            if trainer.optimizer.loss_scale and trainer.state.step == 0:
                trainer.optimizer.loss_scale.value = OVERFLOWING_SCALE
            is_deterministic = torch.are_deterministic_algorithms_enabled()
            assert is_deterministic == ("run.deterministic=true" in arguments)
            if (
                trainer.config.rollout.max_staleness
            ):  # Its thread may capture graphs from the start.
                trainer.publish(for_evaluation=False)
                assert trainer.generator.sampler.steps._graphs._is_probed
            trainer.run()
    if dist.is_initialized():
        dist.destroy_process_group()
