"""Runs many scenarios in one launch, since starting ranks costs more than training a tiny model."""

import json
import sys
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import torch
from safetensors.torch import save_file
from torch.distributed.tensor import DTensor

from rlhf.algorithms import Advantage, TokenLoss
from rlhf.algorithms.losses import Clip
from rlhf.distributed.tensors import local_shard
from rlhf.envs import Feedback
from tests.helpers.running import (
    critic_of,
    policy_of,
    record_gradients,
    reference_of,
    teacher_of,
    trainer_for,
)


@patch("rlhf.kernels.cpu.linear._MIN_WEIGHTS", 1)  # so that our CPU kernels serve tiny layers
def run_scenario(arguments):
    """Train, and leave the gradients and what this rank held in the run folder."""
    with trainer_for(arguments) as trainer:
        recorded = record_gradients(trainer)
        if any(argument.startswith("algorithm.correction=mask") for argument in arguments):
            roughen_sampler(trainer)
        trainer.run()
        path = trainer.checkpoints.path
        world = trainer.world
        networks = {}
        if hasattr(trainer, "reward"):
            networks["policy"] = policy_of(trainer)
            networks["critic"] = critic_of(trainer)
            networks["reference"] = reference_of(trainer)
            networks["teacher"] = teacher_of(trainer)
            if trainer.reward.terms and hasattr(trainer.reward.terms[0].scorer, "model"):
                networks["reward"] = trainer.reward.terms[0].scorer.model.model
            layers = networks["policy"].named_modules()
            replaced = {
                name.rpartition(".")[2] for name, layer in layers if "forward" in vars(layer)
            }
            (path / f"kernels-{world.rank}.json").write_text(json.dumps(sorted(replaced)))
        held = {
            name: list(network.parameters())
            for name, network in networks.items()
            if network is not None
        }
        held["optimizer"] = [
            value for key, value in trainer.optimizer.tensors() if key.startswith("exp_avg")
        ]
        report = {
            name: {
                "sharded": all(isinstance(tensor, DTensor) for tensor in tensors),
                "share": sum(local_shard(t).numel() for t in tensors)
                / max(sum(t.numel() for t in tensors), 1),
            }
            for name, tensors in held.items()
        }
        (path / f"held-{world.rank}.json").write_text(json.dumps(report))
        if world.is_main:
            flat = {
                f"{update}/{name}": value
                for update, step in enumerate(recorded)
                for name, value in step.items()
            }
            save_file(flat, path / "gradients.safetensors")


def roughen_sampler(trainer):
    """Make the sampler's log-probabilities wrong as stale ones are, but not by timing."""
    source = trainer.source
    collect = source.collect

    def rough_collect(position):
        rollout = collect(position)
        for episode in rollout.samples:
            pairs = zip(episode.logprobs, episode.tokens[episode.start :], strict=True)
            episode.logprobs = [logprob + 0.13 * (token % 5 - 2) for logprob, token in pairs]
        return rollout

    source.collect = rough_collect


def first_token(completion_ids):
    return [ids[0] % 2 for ids in completion_ids]


def uneven_reward(completion_ids, prompts, log_extra):
    """Half of the prompts get no reward, and what is logged differs between ranks."""
    applies = [len(prompt.split()) % 2 == 0 for prompt in prompts]
    if any(applies):
        log_extra(
            "even_length",
            [len(ids) if ok else None for ids, ok in zip(completion_ids, applies, strict=True)],
        )
    return [
        sum(ids) % 5 / 4 if ok else None for ids, ok in zip(completion_ids, applies, strict=True)
    ]


def place_in_group(completion_ids):
    """Ranks the three responses to each prompt, and so needs them in one call."""
    totals = torch.tensor([sum(ids) for ids in completion_ids]).view(-1, 3)
    return totals.argsort(stable=True).argsort().flatten() / 2


@dataclass
class AgainstTheRowBefore(Advantage):
    """Depends on every row of the rollout, on their order and on the padded width."""

    normalize: bool = True

    def __call__(self, batch):
        totals = batch.rewards.sum(-1, keepdim=True)
        return (totals - totals.roll(1, 0)) * torch.linspace(1, 2, batch.mask.shape[1])


@dataclass
class CentredByPosition(Clip):
    """Depends in the same way on the whole minibatch."""

    prepares = True

    def prepare(self, logprobs, batch):
        return 1 + (logprobs.roll(1, 0) - logprobs.mean(0)).sigmoid()

    def __call__(self, logprobs, batch):
        return TokenLoss(super().__call__(logprobs, batch).values * batch.prepared)


class Opening:
    """Replaces the prompt, and pays a little in each turn."""

    def reset(self, row, seed):
        self.turns_left = 1 + seed % 3
        return "c d " + "abc"[seed % 3]

    def step(self, reply):
        self.turns_left -= 1
        return Feedback("e f", reward=len(reply) / 8, done=not self.turns_left)


def fails_on_rank_one(completions, trainer_state):
    fails = trainer_state.global_step == 2 and torch.distributed.get_rank() == 1
    return [float("nan") if fails else len(text) % 3 for text in completions]


if __name__ == "__main__":
    for scenario in json.loads(Path(sys.argv[1]).read_text()):
        run_scenario(scenario)
    torch.distributed.destroy_process_group()
