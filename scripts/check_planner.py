"""Compare the planner with the live tensor bytes of a real run on the CPU.

Run `python -m scripts.check_planner OVERRIDE ...` with the arguments of `rlhf.train`. It takes two
steps. The real figure comes from torch's profiler, which sees the allocator and not the planner.
"""

import itertools
import sys
import tempfile

from torch.autograd import profiler

from rlhf.builders.dry_run import describe_run
from rlhf.builders.runs import open_trainer
from rlhf.builders.settle import join_ranks
from rlhf.config.loader import load_config
from rlhf.distributed.launch import apply_launcher
from rlhf.planning.planner import plan_for_this_machine


def planned_and_real_bytes(overrides: list[str]) -> tuple[int, int]:
    """Return the peak that a dry run plans, and the real peak of the second step."""
    with tempfile.TemporaryDirectory() as folder:
        settings = [f"run.dir={folder}", "hardware=cpu", "eval.every=0", "checkpoint.every=0"]
        config = apply_launcher(load_config([*overrides, *settings, "wandb.mode=disabled"]))
        config, world = join_ranks(config)
        lengths = describe_run(config, world)
        assert lengths is not None
        planned = plan_for_this_machine(config, world, lengths).footprint.peak
        profile = profiler.profile(use_kineto=True, profile_memory=True)
        with profile, open_trainer(config, world) as trainer:
            trainer.step()
            with profiler.record_function("second step"):
                trainer.step()

    events = profile.kineto_results.events()
    start = next(event.start_ns() for event in events if event.name() == "second step")
    changes = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
    live = itertools.accumulate(size for _, size in changes)
    return planned, max(size for (at, _), size in zip(changes, live, strict=True) if at >= start)


if __name__ == "__main__":
    planned, real = planned_and_real_bytes(sys.argv[1:])
    print(f"planned {planned / 1e9:.3f} GB, real {real / 1e9:.3f} GB: {planned / real - 1:+.1%}")
