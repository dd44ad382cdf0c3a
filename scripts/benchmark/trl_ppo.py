"""The PPO workload, with its four models, on the last TRL release that has PPO."""

import tempfile
from typing import Any
from unittest.mock import patch

from datasets import Dataset
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer
from trl.experimental.ppo import PPOConfig, PPOTrainer, ppo_trainer

from scripts.benchmark.trl_common import StepTimer, training_arguments
from scripts.benchmark.workload import (
    Recorder,
    Result,
    Workload,
    count_response_tokens,
    run_worker,
    separate_padding,
)


def build_trainer(workload: Workload, tokenizer: Any, output_dir: str) -> PPOTrainer:
    def load(auto_class: Any, source: str | None) -> Any:
        model = auto_class.from_pretrained(source, dtype=workload.dtype)
        model.config.use_cache = False  # for whole-sequence passes; `generate` has its own setting
        return model

    policy = load(AutoModelForCausalLM, workload.model)
    policy.generation_config.pad_token_id = tokenizer.pad_token_id
    prompts = [
        ids for step in range(workload.steps) for ids in workload.prompt_ids(tokenizer, step)
    ]
    dataset = Dataset.from_dict(
        {"input_ids": [ids for ids in prompts for _ in range(workload.samples)]}
    )
    trainer = PPOTrainer(
        args=PPOConfig(
            **training_arguments(workload, output_dir),
            total_episodes=len(dataset),
            num_ppo_epochs=1,
            num_mini_batches=1,
            # This is also the sampling batch, where larger is faster.
            local_rollout_forward_batch_size=workload.rows,
            response_length=workload.max_new_tokens,
            stop_token="eos",
            kl_coef=workload.kl_coef,
            num_sample_generations=0,
        ),
        processing_class=tokenizer,
        model=policy,
        ref_model=load(AutoModelForCausalLM, workload.model),
        reward_model=load(AutoModelForSequenceClassification, workload.reward_model),
        value_model=load(AutoModelForSequenceClassification, workload.reward_model),
        train_dataset=dataset,
    )
    # TRL's own loader always shuffles, and on its last batch makes accelerate update after every
    # microbatch.
    trainer.dataloader = DataLoader(
        dataset, batch_size=workload.rows, collate_fn=trainer.data_collator
    )
    return trainer


def measure(workload: Workload) -> Result:
    recorder = Recorder(workload.device, rest="update")
    tokenizer = AutoTokenizer.from_pretrained(workload.model, padding_side="left")
    separate_padding(tokenizer)
    batch_generation = ppo_trainer.batch_generation
    forward = ppo_trainer.forward

    def timed_generation(model: Any, queries: Any, *args: Any) -> Any:
        with recorder.phase("sampling"):
            sequences, logits = batch_generation(model, queries, *args)
        recorder.add_tokens(
            count_response_tokens(sequences[:, queries.shape[1] :].tolist(), tokenizer.eos_token_id)
        )
        return sequences, logits

    def timed_forward(model: Any, *args: Any) -> Any:
        if model is not trainer.ref_model:
            return forward(model, *args)
        with recorder.phase("scoring"):
            return forward(model, *args)

    # The whole loop is one method, so its phases can be timed only in the functions that it calls.
    timers = patch.multiple(
        ppo_trainer,
        batch_generation=timed_generation,
        forward=timed_forward,
        get_reward=recorder.phase("scoring")(ppo_trainer.get_reward),
    )
    with tempfile.TemporaryDirectory() as output_dir, timers:
        trainer = build_trainer(workload, tokenizer, output_dir)
        trainer.add_callback(StepTimer(recorder))
        trainer.train()
    return recorder.result()


if __name__ == "__main__":
    run_worker(measure)
