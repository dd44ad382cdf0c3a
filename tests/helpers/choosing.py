"""Small environments and a tiny encoder, for choice policies."""

import gymnasium
import numpy as np
import torch
import transformers
from tokenizers import processors

from rlhf.envs.tasks.shopping import shopping_labels
from tests.helpers import tiny

CARTPOLE = [
    "+recipe=cartpole_ppo",
    "hardware=cpu",
    "run.steps=3",
    "update.epochs=2",
    "eval.limit=3",
]
CARTPOLE += ["env.count=5", "env.steps=12", "env.max_turns=15", "update.minibatches=2"]
PENDULUM = ["+recipe=pendulum_ppo", *CARTPOLE[1:]]


def shopping(folder):
    """The overrides of a short run of `choices_ppo` on a tiny BERT with dropout."""
    rows = shopping_labels()["train"]
    words = {
        word for row in rows for text in (row["state"], *row["choices"]) for word in text.split()
    }
    tokenizer = tiny.make_tokenizer(sorted(words))
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<bos> $A",
        pair="<bos> $A <eos> $B",
        special_tokens=[("<bos>", tiny.BOS), ("<eos>", tiny.EOS)],
    )
    sizes = {
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "intermediate_size": 48,
    }
    torch.manual_seed(0)
    config = transformers.BertConfig(
        vocab_size=len(tokenizer), hidden_dropout_prob=0.5, initializer_range=0.1, **sizes
    )
    transformers.BertModel(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    short = [
        "run.steps=3",
        "supervised.start_epochs=0.04",
        "env.count=5",
        "eval.limit=7",
        "optim.lr=1e-3",
    ]
    return ["+recipe=choices_ppo", "hardware=cpu", f"model.name={folder}", *short]


class Counter(gymnasium.Env):
    """Observes its step and earns an integer 1. Action 1 is masked.

    It ends after three steps, or goes wrong there.
    """

    observation_space = gymnasium.spaces.Box(0, 9, (1,))
    action_space = gymnasium.spaces.Discrete(3, start=5)

    def __init__(self, end="terminated"):
        self.end = end

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return np.zeros(1, np.float32), {"action_mask": [1, 0, 1]}

    def step(self, action):
        assert action in (5, 7)
        self.count += 1
        end = self.end if self.count == 3 else None
        if end == "raises":
            raise KeyError("oops")
        observation = np.array([np.inf if end == "observation" else self.count], np.float32)
        info = {
            "action_mask": [0, 0, 0] if end in ("mask", "truncated", "terminated") else [1, 0, 1]
        }
        return (
            observation,
            np.nan if end == "reward" else 1,
            end == "terminated",
            end == "truncated",
            info,
        )


class Levers(gymnasium.Env):
    """Observes its step, and takes a 2 x 2 action with a narrow, a wide, no and a lower bound."""

    observation_space = gymnasium.spaces.Box(0, 9, (1,))

    def __init__(self, high=300.0, whole_numbers=False):
        low = np.array([[-0.1, 100], [-np.inf, 0]])
        high = np.array([[0.1, high], [np.inf, np.inf]])
        self.action_space = gymnasium.spaces.Box(low, high, dtype=np.float64)
        if whole_numbers:
            self.action_space = gymnasium.spaces.Box(0, 5, (2,), dtype=np.int64)

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        assert isinstance(action, np.ndarray)
        assert action in self.action_space
        self.count += 1
        reward = -abs(action[0, 1] - 250) / 50 - abs(action[1, 0] + 1)
        return np.array([self.count], np.float32), reward, False, False, {}
