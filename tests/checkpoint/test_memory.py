"""A long run holds no more memory than a short one."""

import gc
import logging
import sys
import tracemalloc

import pytest
import torch

from rlhf.errors import StopTraining

# The diagnoses' windows and Python's caches have filled by the first of these steps.
FIRST_STEP = 100
LAST_STEP = 160
MOST_BYTES_A_STEP = 100


def tensor_bytes():
    """Count the storage of every live tensor, which `tracemalloc` does not see."""
    storages = {}
    for item in gc.get_objects():
        if type(item) in (torch.Tensor, torch.nn.Parameter) and not item.is_mkldnn:
            storage = item.untyped_storage()
            storages[id(storage)] = storage
    return sum(storage.nbytes() for storage in storages.values())


class GrowthMeter:
    """A callback that measures, while the loop is running, how the memory that is held grows."""

    def __init__(self, first_step, last_step):
        self.first_step = first_step
        self.last_step = last_step
        self.readings = []

    def __call__(self, metrics):
        step = metrics["step"]
        if step == self.first_step - 30:
            # What is replaced each step must be traced in both readings, or it would seem new.
            tracemalloc.start()
        if step in (self.first_step, self.last_step):
            sys._clear_type_cache()  # It holds up to 4,096 names of attributes.
            gc.collect()
            self.readings.append(tensor_bytes() + tracemalloc.get_traced_memory()[0])
        if step == self.last_step:
            raise StopTraining

    def bytes_a_step(self):
        first, last = self.readings
        return (last - first) / (self.last_step - self.first_step)


def measure_growth(runs, meter, *callbacks):
    options = ["rollout.prompts=2", "rollout.max_new_tokens=3", "run.steps=500"]
    with runs.trainer(*options, "eval.every=10", "checkpoint.every=10") as trainer:
        trainer.listeners += [*callbacks, meter]
        try:
            trainer.run()
        finally:
            tracemalloc.stop()
    return meter.bytes_a_step()


@pytest.fixture(autouse=True)
def without_logging():
    """The handlers of pytest would keep every record."""
    logging.disable()
    yield
    logging.disable(logging.NOTSET)


@pytest.mark.slow
def test_nothing_piles_up_from_step_to_step(runs):
    assert measure_growth(runs, GrowthMeter(FIRST_STEP, LAST_STEP)) < MOST_BYTES_A_STEP


@pytest.mark.slow
@pytest.mark.parametrize("leak", [dict, lambda _: torch.zeros(2500)], ids=["metrics", "tensor"])
def test_the_meter_notices_what_is_kept_from_each_step(runs, leak):
    kept = []
    growth = measure_growth(runs, GrowthMeter(31, 35), lambda metrics: kept.append(leak(metrics)))
    assert growth > 10 * MOST_BYTES_A_STEP
