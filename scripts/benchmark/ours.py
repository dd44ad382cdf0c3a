"""Any workload on this trainer, through the same objects that `rlhf.train` builds."""

import itertools
import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

from transformers import AutoTokenizer

from rlhf.config.loader import load_config
from rlhf.data.sets import ShuffledOrder
from rlhf.distributed.launch import apply_launcher
from rlhf.inference.sampling import Response
from rlhf.run.plan import open_trainer
from rlhf.run.settle import join_ranks
from scripts.benchmark.workload import Recorder, Result, Workload, run_worker

_PHASES = {
    "sample": "sampling",
    "reward": "scoring",
    "reference": "scoring",
    "critic": "scoring",
    "policy": "scoring",
}


def overrides(workload: Workload) -> list[str]:
    task = ["algorithm=grpo", "reward.function=scripts.benchmark.workload:checksum_reward"]
    if workload.name == "ppo":
        task = [
            f"reward.model={workload.reward_model}",
            "algorithm.advantage.lam=0.95",
            "critic.kind=separate",
            f"critic.name={workload.reward_model}",
        ]
    return [
        *task,
        f"hardware={'gpu' if workload.device == 'cuda' else 'cpu'}",
        f"model.name={workload.model}",
        f"model.precision={'bf16' if workload.dtype == 'bfloat16' else 'fp32'}",
        f"run.seed={workload.seed}",
        f"run.steps={workload.steps}",
        f"rollout.prompts={workload.prompts_per_step}",
        f"rollout.samples={workload.samples}",
        f"rollout.max_new_tokens={workload.max_new_tokens}",
        f"kl.coef={0 if workload.name == 'sampling' else workload.kl_coef}",
        f"optim.lr={workload.learning_rate}",
        "eval.every=0",
        "checkpoint.every=0",
        "wandb.mode=disabled",
        *workload.overrides,
    ]


@contextmanager
def trainer_for(workload: Workload) -> Iterator[Any]:
    # The prompts come in file order, as they do for the peers.
    in_order = patch.object(ShuffledOrder, "index_at", lambda self, position, seed: position)
    with tempfile.TemporaryDirectory() as folder, in_order:
        data = Path(folder, "train.jsonl")
        data.write_text(
            "".join(json.dumps({"prompt": question}) + "\n" for question in workload.questions)
        )
        config = load_config([*overrides(workload), f"data.path={data}", f"run.dir={folder}/run"])
        config = apply_launcher(config)
        with open_trainer(*join_ranks(config)) as trainer:
            yield trainer


def least_flops(trainer: Any, workload: Workload, step: int, response_tokens: int) -> float:
    """Count the linear layers' work, with each prompt computed once in a pass.

    A backward pass counts as two forward ones.
    """
    updater = trainer.updater
    model = updater.policy.model
    head = model.get_output_embeddings().weight.numel()
    trunk = sum(weight.numel() for weight in model.base_model.parameters()) - head
    prompts = workload.prompt_ids(AutoTokenizer.from_pretrained(workload.model), step)
    tokens = response_tokens + sum(map(len, prompts))
    with_head = 1  # sampling
    without_head = 0
    if workload.name != "sampling":
        with_head += 1 + 3  # the reference, and the update
    if workload.name == "ppo":
        without_head += 1  # the reward model
    if updater.policy.critic is not None:
        without_head += 1 + 3  # the critic's old values, and its update
    return 2 * ((with_head + without_head) * trunk * tokens + with_head * head * response_tokens)


def warm_up(trainer: Any, workload: Workload) -> None:
    """Eight tokens after reversed prompts, as vLLM gets."""
    prompts = (
        workload.prompt_ids(AutoTokenizer.from_pretrained(workload.model), 0) * workload.samples
    )
    looks = itertools.count()
    trainer.generator.sampler.sample(
        [Response(ids[::-1], 0) for ids in prompts], 1.0, lambda _: next(looks) < 8
    )


def measure(workload: Workload) -> Result:
    with trainer_for(workload) as trainer:
        if workload.name == "sampling":
            warm_up(trainer, workload)
        recorder = Recorder(
            workload.device, rest="sampling" if workload.name == "sampling" else "update"
        )
        for step in range(workload.steps):
            if workload.name == "sampling":
                episodes = trainer.source.collect(step * workload.prompts_per_step).episodes
                recorder.add_tokens(sum(episode.length for episode in episodes))
            else:
                trainer.step()
                assert trainer.state.unreported is not None
                metrics = trainer.state.unreported["metrics"]
                recorder.add_tokens(metrics["perf/response_tokens"])
                for ours, common in _PHASES.items():
                    recorder.add_seconds(common, metrics.get(f"perf/{ours}_seconds", 0.0))
            recorder.end_step()
        result = recorder.result()
        result.flops = [
            least_flops(trainer, workload, *step) for step in enumerate(result.response_tokens)
        ]
        return result


if __name__ == "__main__":
    run_worker(measure)
