"""Compare the planner with the live tensor bytes of a real run on the CPU.

Run `python -m scripts.check_planner OVERRIDE ...` with the arguments of `rlhf.train`. It takes two
steps. The real figure is the tensors held after the first, plus the most that torch's profiler sees
the allocator add in the second.
"""

import gc
import itertools
import sys
import tempfile

from torch import Tensor, nn
from torch.autograd import profiler

from rlhf.config.loader import load_config
from rlhf.distributed.launch import apply_launcher
from rlhf.planning.planner import plan_for_this_machine
from rlhf.run.dry_run import describe_run
from rlhf.run.plan import open_trainer, prepare
from rlhf.run.settle import join_ranks


def planned_and_real_bytes(overrides: list[str]) -> tuple[int, int]:
    """Return the peak that a dry run plans, and the real peak of the second step."""
    with tempfile.TemporaryDirectory() as folder:
        settings = [f"run.dir={folder}", "hardware=cpu", "eval.every=0", "checkpoint.every=0"]
        config = apply_launcher(load_config([*overrides, *settings, "wandb.mode=disabled"]))
        config, world = join_ranks(config)
        lengths = describe_run(prepare(config, world))
        assert lengths is not None
        planned = plan_for_this_machine(config, world, lengths).footprint.peak
        held_before = _held_bytes()
        with open_trainer(config, world) as trainer:
            trainer.step()
            held = _held_bytes() - held_before
            with profiler.profile(use_kineto=True, profile_memory=True) as profile:
                trainer.step()

    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return planned, held + max(itertools.accumulate(event.nbytes() for event in events))


def _held_bytes() -> int:
    """Add up the process's tensors. The profiler misses weights that are mapped from a file."""
    gc.collect()
    tensors = [item for item in gc.get_objects() if type(item) in (Tensor, nn.Parameter)]
    storages = [tensor.untyped_storage() for tensor in tensors if not tensor.is_meta]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


if __name__ == "__main__":
    planned, real = planned_and_real_bytes(sys.argv[1:])
    print(f"planned {planned / 1e9:.3f} GB, real {real / 1e9:.3f} GB: {planned / real - 1:+.1%}")
