"""Tiny policies and samplers on a CUDA device, real or simulated."""

import copy

import torch

from rlhf.config.schema import LoraConfig
from rlhf.inference.engine import DecodeEngine
from rlhf.inference.sampler_model import LiveWeights, SamplerModel
from rlhf.inference.sampling import StopRule
from rlhf.models.actor_critic import PolicyNetwork
from rlhf.models.adapters.lora import add_lora
from rlhf.models.capabilities import enable_fast_paths
from rlhf.models.head import Entropy
from rlhf.models.layouts.microbatch import Microbatch
from rlhf.models.precision import Precision
from rlhf.models.weights import ModelWeights

CUDA = torch.device("cuda", 0)


class PlacedPolicy:
    """A copy of a model, made ready for a device as a run would."""

    def __init__(self, model, device=CUDA, dtype=torch.float32, lora=False):
        model = copy.deepcopy(model)
        self.precision = Precision(device, dtype)
        self.policy = PolicyNetwork(
            model, enable_fast_paths(model, "policy"), 0.7, head_chunk_size=1000
        )
        self.weights = ModelWeights(model)
        if lora:
            add_lora(model, LoraConfig(rank=2), seed=0)
            generator = torch.Generator().manual_seed(0)
            for name, weight in model.named_parameters():
                if "lora_B" in name:
                    weight.data.normal_(std=0.1, generator=generator)
        self.precision.prepare(model)
        self.policy.to(device)

    def scores(self, episodes):
        with self.precision.autocast():
            return self.policy(Microbatch(episodes, self.precision.device), entropy=Entropy.TRAIN)

    def scores_and_gradients(self, episodes):
        """Return the log-probabilities, and the gradients by name, on the host."""
        scores = self.scores(episodes)
        (scores.logprobs.sum() + 0.3 * scores.entropy.sum()).backward()
        named = self.policy.named_parameters()
        gradients = {name: weight.grad.cpu() for name, weight in named if weight.requires_grad}
        return scores.logprobs.detach().cpu(), gradients

    def sampler(self, max_rows=4, max_new_tokens=12, eos=(2,)):
        stream = LiveWeights(self.weights, self.precision).stream
        model = SamplerModel(self.weights.new_skeleton(), stream, self.precision)
        return DecodeEngine(model, StopRule(max_new_tokens, frozenset(eos)), max_rows, 600)
