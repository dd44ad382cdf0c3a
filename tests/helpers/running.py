"""Run the product in the test's own process, and read what it wrote."""

import itertools
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from unittest.mock import patch

import torch

from rlhf import train
from rlhf.checkpoint.formats import read_checkpoint
from rlhf.checkpoint.run_folder import read_log
from rlhf.config.loader import load_config
from rlhf.core.objective import Objective
from rlhf.core.rollout import Rollout
from rlhf.distributed.launch import apply_launcher
from rlhf.distributed.tensors import full_tensor
from rlhf.run import plan
from rlhf.run.algorithm import build_algorithm
from rlhf.run.plan import open_trainer
from rlhf.run.settle import join_ranks

ROOT = Path(__file__).parents[2]


@dataclass
class Run:
    path: Path
    output: str = ""

    @property
    def metrics(self):
        return list(read_log(self.path / "metrics.jsonl"))

    @property
    def results(self):
        """The metrics that do not depend on the clock."""
        return [{k: v for k, v in row.items() if not k.startswith("perf/")} for row in self.metrics]

    @property
    def samples(self):
        return list(read_log(self.path / "samples.jsonl"))

    @property
    def checkpoints(self):
        return sorted(self.path.glob("checkpoints/step-*"))

    def column(self, name):
        return [row[name] for row in self.metrics if name in row]

    def tensors(self):
        """Return the whole tensors of the last checkpoint."""
        reader = read_checkpoint(self.checkpoints[-1]).reader()
        return {key: reader.read(key) for key in reader.listing()}

    def assert_identical(self, other):
        # A yardstick depends on how the reward was named.
        ours, theirs = ([row | {"scored_by": None} for row in run.samples] for run in (self, other))
        assert ours == theirs
        assert self.results == other.results
        torch.testing.assert_close(self.tensors(), other.tensors(), rtol=0, atol=0)


class Runs:
    def __init__(self, toy, folder, capsys):
        self.toy, self.folder, self._capsys = toy, folder, capsys
        self._numbers = itertools.count()

    def arguments(self, *overrides, name=None):
        path = self.folder / (name or f"run{next(self._numbers)}")
        return [*self.toy, f"run.dir={path}", *overrides], path

    def train(self, *overrides, name=None, status=0):
        arguments, path = self.arguments(*overrides, name=name)
        self._capsys.readouterr()
        found = train.main(arguments)
        output = "".join(self._capsys.readouterr())
        assert found == status, output
        return Run(path, output)

    def refusal(self, *overrides, name=None):
        return self.train(*overrides, name=name, status=2).output

    def trainer(self, *overrides, name=None):
        return trainer_for(self.arguments(*overrides, name=name)[0])


@contextmanager
def trainer_for(arguments):
    config = load_config(arguments)
    config = apply_launcher(config)
    with open_trainer(*join_ranks(config)) as trainer:
        yield trainer


@contextmanager
def provided(objects):
    """Let a command name each of the objects as `python:NAME`, as `rlhf.fit` does."""
    prepare = plan.prepare
    named = {f"python:{name}": value for name, value in objects.items()}
    with patch.object(plan, "prepare", lambda config, world, *_: prepare(config, world, named)):
        yield


def policy_of(trainer):
    return trainer.updater.policy.actor.module


def critic_of(trainer):
    """Return the separate critic, or None."""
    critic = trainer.updater.policy.critic
    return critic and critic.module


def reference_of(trainer):
    """Return the frozen copy of the policy, or None if the run has none."""
    reference = trainer.updater.policy.reference
    if reference is None:
        return None
    with reference() as model:
        return None if model is policy_of(trainer) else model


def teacher_of(trainer):
    """Return the network of a local teacher, or None."""
    scorer = trainer.updater.policy.teacher
    return scorer and getattr(scorer.teacher, "network", None)


def objective_of(config):
    algorithm = build_algorithm(config)
    algorithm.kl.coef = 0.0
    is_off_policy = config.rollout.max_staleness > 0
    return Objective(algorithm.loss, algorithm.kl, config.algorithm, config.critic, is_off_policy)


def experience_from(trainer, samples, kl_coef=0.0):
    """Return the experience of samples that the test has chosen, for the trainer's next update."""
    trainer.kl.coef = kl_coef
    version = trainer.updater.policy.version
    rollout = Rollout(samples, samples, [], version, has_baselines=True)
    if hasattr(trainer, "generator"):
        size = trainer.config.rollout.samples
        rollout = replace(
            rollout, generator=trainer.generator, reward=trainer.reward, group_size=size
        )
    return trainer.make_experience(rollout)


def experience_of(trainer, samples=None):
    """Return the given samples, or a new rollout's, with their padded batch at no KL penalty."""
    samples = samples or trainer.source.collect(0).samples
    coef = trainer.kl.coef
    batch = experience_from(trainer, samples).batch.gather_padded()
    trainer.kl.coef = coef
    return samples, batch


def record_gradients(trainer):
    """A list that gains, at each optimiser step, the whole gradients by name, before clipping."""
    recorded, optimizer = [], trainer.optimizer
    step = optimizer.step

    def recording_step(**options):
        named = {
            key.removeprefix("weight/"): w
            for key, w in optimizer.tensors()
            if key.startswith("weight/")
        }
        recorded.append(
            {name: full_tensor(w.grad).clone() for name, w in named.items() if w.grad is not None}
        )
        return step(**options)

    optimizer.step = recording_step
    return recorded


def relative_error(found, expected):
    """Over all the tensors of two dictionaries, taken as one vector."""
    assert found.keys() == expected.keys()
    a, b = (
        torch.cat([part[name].flatten().double() for name in sorted(expected)])
        for part in (found, expected)
    )
    assert b.norm() > 0
    return ((a - b).norm() / b.norm()).item()
