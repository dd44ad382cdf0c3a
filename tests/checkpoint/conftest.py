import pytest

from rlhf.core.loop import TrainingLoop


class Crash(BaseException):
    """Unlike an error, it leaves the run no chance to save."""


@pytest.fixture
def crash_after(runs, monkeypatch):
    """Train in the folder `run`, and end as a kill would once the given step is logged."""
    take_step = TrainingLoop.step

    def train(last_step, *overrides):
        def crashing_step(trainer):
            if trainer.state.step == last_step:
                raise Crash
            take_step(trainer)

        with monkeypatch.context() as patch:
            patch.setattr(TrainingLoop, "step", crashing_step)
            with pytest.raises(Crash):
                runs.train(*overrides, name="run")

    return train
