"""The quickstart's task on TRL's GRPO, for `time_to_score`. The arguments are SEED RATE LOG."""

import json
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from rlhf.envs.tasks.datasets import word_problems
from rlhf.rewards.gsm8k import brief_answer_reward
from scripts.benchmark.trl_common import training_arguments
from scripts.benchmark.workload import Workload

MAX_STEPS = 12


def main(seed: int, rate: float, log: Path) -> None:
    train, test = (
        Dataset.from_list(
            [row | {"prompt": [{"role": "user", "content": row["question"]}]} for row in rows]
        )
        for rows in (word_problems()["train"], word_problems()["test"])
    )
    workload = Workload(
        "grpo",
        list(train["question"]),
        is_bf16=torch.cpu._is_avx512_bf16_supported(),
        max_new_tokens=32,
        microbatch_rows=16,
        seed=seed,
        learning_rate=rate,
    )

    def reward(completion_ids: list[list[int]], answer: list[str], **_: Any) -> list[float]:
        texts = tokenizer.batch_decode(completion_ids, skip_special_tokens=True)
        finished = [tokenizer.eos_token_id in ids for ids in completion_ids]
        return brief_answer_reward(texts, answer, finished, lambda *_: None)

    class Evaluation(TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
            started = time.perf_counter()
            inputs = tokenizer.apply_chat_template(
                list(test["prompt"]), add_generation_prompt=True, padding=True, return_tensors="pt"
            )
            model.eval()
            tokens = model.generate(**inputs, max_new_tokens=32, do_sample=False, use_cache=True)
            model.train()
            scores = reward(tokens[:, inputs["input_ids"].shape[1] :].tolist(), test["answer"])
            row = {"step": state.global_step, "eval/accuracy": fmean(s == 1 for s in scores)}
            row["perf/eval_seconds"] = time.perf_counter() - started
            with log.open("a") as file:
                print(json.dumps(row), file=file)

    with tempfile.TemporaryDirectory() as output_dir:
        config = GRPOConfig(
            **training_arguments(workload, output_dir) | {"temperature": 0.7},
            # Weights in bf16 would round an update of this size away.
            model_init_kwargs={"dtype": "float32"},
            max_steps=MAX_STEPS,
            num_generations=workload.samples,
            max_completion_length=workload.max_new_tokens,
        )
        trainer = GRPOTrainer(workload.model, reward, config, train, callbacks=[Evaluation()])
        tokenizer = trainer.processing_class
        tokenizer.padding_side = "left"
        trainer.train()


if __name__ == "__main__":
    main(int(sys.argv[1]), float(sys.argv[2]), Path(sys.argv[3]))
