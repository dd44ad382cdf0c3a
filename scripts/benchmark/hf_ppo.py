"""PPO in plain transformers: `generate`, then padded passes of a policy, a reference and a critic.

It is a yardstick for time and memory, with the losses of `gsm8k_ppo` at gamma = lambda = 1.
"""

import copy
from typing import Any

import torch
from torch import Tensor
from transformers import (
    AutoModelForCausalLM,
    AutoModelForTokenClassification,
    AutoTokenizer,
    GenerationConfig,
)

from scripts.benchmark.workload import Recorder, Result, Workload, checksum_reward, run_worker

_MINIBATCHES = 4
_ENTROPY_COEF = 0.001


class PlainPPO:
    """Holds the models. In shapes, B counts responses, and T their padded length."""

    def __init__(self, workload: Workload) -> None:
        self.workload = workload
        self.dtype = getattr(torch, workload.dtype)
        self.tokenizer = AutoTokenizer.from_pretrained(workload.model, padding_side="left")
        policy = AutoModelForCausalLM.from_pretrained(
            workload.model, dtype=torch.float32, use_kernels=False
        )
        critic = AutoModelForTokenClassification.from_pretrained(
            workload.model, use_kernels=False, dtype=torch.float32, num_labels=1
        )
        self.reference = copy.deepcopy(policy).to(workload.device, self.dtype)
        self.policy = policy.to(workload.device)
        self.critic = critic.to(workload.device)
        weights = [*policy.parameters(), *critic.parameters()]
        self.optimizer = torch.optim.AdamW(weights, workload.learning_rate, fused=True)

    @torch.no_grad()
    def sample(self, step: int) -> tuple[dict[str, Tensor], Tensor]:
        """Return the models' inputs, and which of the responses' tokens count, (B, T)."""
        prompts = {"input_ids": self.workload.prompt_ids(self.tokenizer, step)}
        batch = self.tokenizer.pad(prompts, return_tensors="pt").to(self.workload.device)
        eos = self.tokenizer.eos_token_id
        settings = GenerationConfig(
            do_sample=True,
            top_k=0,
            max_new_tokens=self.workload.max_new_tokens,
            eos_token_id=eos,
            pad_token_id=self.tokenizer.pad_token_id,
        )
        sampler = copy.deepcopy(self.policy).to(self.dtype)
        tokens = sampler.generate(**batch, generation_config=settings)
        is_eos = (tokens[:, batch["input_ids"].shape[1] :] == eos).long()
        mask = is_eos.cumsum(1) - is_eos == 0
        attention_mask = torch.cat([batch["attention_mask"], mask.long()], 1)
        positions = (attention_mask.cumsum(1) - 1).clamp(min=0)
        inputs = {"input_ids": tokens, "attention_mask": attention_mask, "position_ids": positions}
        return inputs, mask

    def run(self, model: Any, inputs: dict[str, Tensor], rows: Tensor, **options: Any) -> Tensor:
        """Return a model's logits for some rows, in float32."""
        is_mixed = self.dtype != torch.float32
        with torch.autocast(self.workload.device, torch.bfloat16, enabled=is_mixed):
            microbatch = {name: values[rows] for name, values in inputs.items()}
            return model(**microbatch, use_cache=False, **options).logits[:, :-1].float()

    def logprobs(
        self, model: Any, inputs: dict[str, Tensor], rows: Tensor, width: int
    ) -> tuple[Tensor, Tensor]:
        """Return those of the sampled tokens (rows, T), and of all tokens (rows, T, vocabulary)."""
        all_logprobs = self.run(model, inputs, rows, logits_to_keep=width + 1).log_softmax(-1)
        targets = inputs["input_ids"][rows, -width:, None]
        return all_logprobs.gather(-1, targets)[..., 0], all_logprobs

    def values(self, inputs: dict[str, Tensor], rows: Tensor, width: int) -> Tensor:
        return self.run(self.critic, inputs, rows)[:, -width:, 0]

    @torch.no_grad()
    def score(self, inputs: dict[str, Tensor], mask: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the old log-probabilities, the advantages and the returns, (B, T) each."""
        width = mask.shape[1]
        parts = torch.arange(len(mask), device=mask.device).split(self.workload.microbatch_rows)
        old = torch.cat([self.logprobs(self.policy, inputs, rows, width)[0] for rows in parts])
        ref = torch.cat([self.logprobs(self.reference, inputs, rows, width)[0] for rows in parts])
        values = torch.cat([self.values(inputs, rows, width) for rows in parts])
        scores = torch.tensor(checksum_reward(inputs["input_ids"][:, -width:].tolist()))
        penalties = self.workload.kl_coef * (old - ref) * mask
        returns = scores.to(mask.device)[:, None] - penalties.flip(1).cumsum(1).flip(1)
        advantages = returns - values
        return old, (advantages - advantages[mask].mean()) / advantages[mask].std(), returns

    def update(
        self,
        inputs: dict[str, Tensor],
        mask: Tensor,
        old: Tensor,
        advantages: Tensor,
        returns: Tensor,
    ) -> None:
        width = mask.shape[1]
        for minibatch in torch.randperm(len(mask)).to(mask.device).chunk(_MINIBATCHES):
            weights = mask / mask[minibatch].sum()
            for rows in minibatch.split(self.workload.microbatch_rows):
                logprobs, all_logprobs = self.logprobs(self.policy, inputs, rows, width)
                entropy = -(all_logprobs.exp() * all_logprobs).sum(-1)
                ratio = (logprobs - old[rows]).exp()
                gain = torch.min(ratio * advantages[rows], ratio.clamp(0.8, 1.2) * advantages[rows])
                (-(gain + _ENTROPY_COEF * entropy) * weights[rows]).sum().backward()
                del all_logprobs
                errors = self.values(inputs, rows, width) - returns[rows]
                (errors.square() * weights[rows] / 2).sum().backward()
            for model in (self.policy, self.critic):
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            self.optimizer.step()
            self.optimizer.zero_grad()


def measure(workload: Workload) -> Result:
    torch.manual_seed(workload.seed)
    ppo = PlainPPO(workload)
    recorder = Recorder(workload.device, rest="update")
    for step in range(workload.steps):
        with recorder.phase("sampling"):
            inputs, mask = ppo.sample(step)
        with recorder.phase("scoring"):
            experience = ppo.score(inputs, mask)
        ppo.update(inputs, mask, *experience)
        recorder.add_tokens(int(mask.sum()))
        recorder.end_step()
    return recorder.result()


if __name__ == "__main__":
    run_worker(measure)
