"""The GRPO workload on current TRL."""

import tempfile
from typing import Any

from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from scripts.benchmark.trl_common import StepTimer, training_arguments
from scripts.benchmark.workload import Recorder, Result, Workload, checksum_reward, run_worker


def measure(workload: Workload) -> Result:
    recorder = Recorder(workload.device, rest="update")

    class TimedTrainer(GRPOTrainer):
        def _generate_single_turn(self, *args: Any, **kwargs: Any) -> Any:
            with recorder.phase("sampling"):
                output = super()._generate_single_turn(*args, **kwargs)
            # TRL has already cut each response after its EOS.
            recorder.add_tokens(sum(map(len, output[0])))
            return output

        def _get_per_token_logps_and_entropies(self, model: Any, *args: Any, **kwargs: Any) -> Any:
            logprobs = super()._get_per_token_logps_and_entropies
            if model is self.ref_model:
                logprobs = recorder.phase("scoring")(logprobs)
            return logprobs(model, *args, **kwargs)

    chats = [chat for step in range(workload.steps) for chat in workload.chats(step)]
    with tempfile.TemporaryDirectory() as output_dir:
        config = GRPOConfig(
            **training_arguments(workload, output_dir),
            model_init_kwargs={"dtype": workload.dtype},
            max_steps=workload.steps,
            num_generations=workload.samples,
            max_completion_length=workload.max_new_tokens,
            beta=workload.kl_coef,
            shuffle_dataset=False,
            disable_dropout=True,
        )
        TimedTrainer(
            model=workload.model,
            reward_funcs=checksum_reward,
            args=config,
            train_dataset=Dataset.from_dict({"prompt": chats}),
            callbacks=[StepTimer(recorder)],
        ).train()
    return recorder.result()


if __name__ == "__main__":
    run_worker(measure)
