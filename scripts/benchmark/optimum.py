"""Measure how near each algorithm comes to the best policy, on a task where that is known.

The objective is reward - BETA * KL(policy || reference). One early token of a response decides its
reward, which is paid at the end. The best policy tilts that token by exp(reward / BETA), and leaves
all others alone. A learner loses by tilting too little or too much, and by drifting elsewhere.

Run `python -m scripts.benchmark.optimum [ALGORITHM ...] [--seeds N] [--responses N]`.
"""

import argparse
import contextlib
import io
import json
import tempfile
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import torch
import yaml
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import Tensor
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedModel, PreTrainedTokenizerFast

import rlhf
from rlhf.config.recipes import algorithm_files

BETA = 0.25
PROMPTS = ["a", "b b", "c d", "e e e"]
WORDS = ["<end>", *"abcdefghijklmno"]
PAY = torch.tensor([float(word in "fgh") for word in WORDS])


class Score(NamedTuple):
    """A policy's expected reward and KL, and its share of the possible gain in the objective."""

    reward: float
    kl: float
    share: float


def first_token_is_paid(completion_ids: list[list[int]]) -> list[float]:
    return [PAY[response[0]].item() for response in completion_ids]


class Task:
    """A random reference model, saved in `folder`, and responses of up to `length` tokens."""

    def __init__(self, folder: Path, length: int = 48) -> None:
        self.folder = folder
        self.length = length
        backend = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<end>"))
        backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>")
        self.prompts = [torch.tensor([tokenizer(prompt)["input_ids"]]) for prompt in PROMPTS]
        config = LlamaConfig(
            vocab_size=len(WORDS),
            hidden_size=48,
            intermediate_size=96,
            num_hidden_layers=2,
            num_attention_heads=4,
            initializer_range=0.05,
            eos_token_id=0,
            bos_token_id=None,
            pad_token_id=None,
        )
        torch.manual_seed(3)
        self.reference = LlamaForCausalLM(config).eval()
        self.reference.save_pretrained(folder / "model")
        tokenizer.save_pretrained(folder / "model")

    def train(self, algorithm: str, responses: int = 64, **keys: Any) -> rlhf.Result:
        """Train with the algorithm's own defaults, at one rate and with one number of responses."""
        samples = yaml.safe_load(algorithm_files()[algorithm].read_bytes())["rollout"]["samples"]
        anchor = {"kl.coef": BETA}
        if algorithm == "apo":
            anchor = {"algorithm.advantage.beta": BETA, "algorithm.loss.beta": BETA}
        run = Path(tempfile.mkdtemp(dir=self.folder))
        recipe = {
            "hardware": "cpu",
            "model": {"name": str(self.folder / "model")},
            "run": {"steps": 80, "dir": str(run / "run")},
            "rollout": {"prompts": responses // samples, "max_new_tokens": self.length},
            "optim": {"lr": 1e-3, "schedule": "linear"},
            "eval": {"every": 0},
            "checkpoint": {"every": 0},
            "wandb": {"mode": "disabled"},
        }
        (run / "recipe.yaml").write_text(json.dumps(recipe))
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            return rlhf.fit(
                run / "recipe.yaml",
                {"algorithm": algorithm} | anchor | keys,
                reward=first_token_is_paid,
                dataset=[{"prompt": prompt} for prompt in PROMPTS] * 16,
            )

    @torch.no_grad()
    def score(self, policy: PreTrainedModel, samples: int = 128) -> Score:
        """The reward is exact. The KL is exact at each position of sampled responses."""
        torch.manual_seed(0)
        rows: list[Tensor] = []
        for prompt in self.prompts:
            tokens = policy.generate(
                prompt.repeat(samples, 1),
                do_sample=True,
                top_k=0,
                max_new_tokens=self.length,
                pad_token_id=0,
            )
            start = prompt.shape[1]
            ours = policy(tokens[:, :-1]).logits[:, start - 1 :].log_softmax(-1)
            theirs = self.reference(tokens[:, :-1]).logits[:, start - 1 :].log_softmax(-1)
            ends = (tokens[:, start:] == 0).long()
            is_running = ends.cumsum(1) == ends
            kl = ((ours.exp() * (ours - theirs)).sum(-1) * is_running).sum(1).mean()
            reward = ours[0, 0].exp() @ PAY
            untrained = theirs[0, 0].exp() @ PAY
            best = BETA * (theirs[0, 0] + PAY / BETA).logsumexp(0)
            rows.append(torch.stack([reward, kl, reward - BETA * kl - untrained, best - untrained]))
        reward, kl, gain, possible_gain = torch.stack(rows).mean(0)
        return Score(reward.item(), kl.item(), (gain / possible_gain).item())


def main(algorithms: list[str], seeds: int, responses: int) -> None:
    print("| Algorithm | Reward | KL | Share | By seed |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        task = Task(Path(folder))
        for name in algorithms or sorted(algorithm_files().keys() - {"distill"}):
            runs = (task.train(name, responses, **{"run.seed": seed}) for seed in range(seeds))
            scores = [task.score(run.model) for run in runs]
            means = " | ".join(f"{fmean(column):.2f}" for column in zip(*scores, strict=True))
            shares = ", ".join(f"{score.share:.3f}" for score in scores)
            print(f"| `{name}` | {means} | {shares} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("algorithms", nargs="*")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--responses", type=int, default=64)
    main(**vars(parser.parse_args()))
