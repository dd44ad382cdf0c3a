"""Time steps of `gsm8k_ppo`'s GPU preset with random weights, beside plain transformers.

Run `python -m scripts.benchmark.preset`. It downloads nothing. `--tiny` tries it on any machine.
"""

import argparse
import tempfile
from pathlib import Path

from rlhf.config.keys import with_changes
from rlhf.config.loader import load_config
from scripts.benchmark import random_inputs
from scripts.benchmark.__main__ import Side, run
from scripts.benchmark.environments import default_device
from scripts.benchmark.tables import matmul_rate, print_comparison
from scripts.benchmark.workload import Workload
from scripts.model_shapes import SHAPES

_TINY_SHAPE = {"vocab_size": 1100, "hidden_size": 32, "intermediate_size": 64}
_TINY_SHAPE |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
_TINY_SIZES = {"rollout.prompts": 16, "rollout.max_new_tokens": 8}
_STEPS = 2  # the first one also pays for the checks of the fast paths, and for warming up


def preset_workload(is_tiny: bool, folder: Path) -> Workload:
    """Return the preset's sizes, on a random model whose responses run to the limit."""
    config = load_config(["+recipe=gsm8k_ppo", "hardware=gpu"])
    shape = {name: getattr(SHAPES[config.model.name], name) for name in _TINY_SHAPE}
    if is_tiny:
        config = with_changes(config, _TINY_SIZES)
        shape = _TINY_SHAPE
    overrides = [
        "algorithm=ppo",
        "critic.kind=separate",
        f"algorithm.entropy_coef={config.algorithm.entropy_coef}",
        f"rollout.max_rows={config.rollout.max_rows}",
        f"update.minibatches={config.update.minibatches}",
    ]
    return Workload(
        "grpo",  # the kind of workload that has a reward function
        random_inputs.questions(_STEPS * config.rollout.prompts),
        random_inputs.save_model(folder / "policy", shape),
        default_device(),
        prompts_per_step=config.rollout.prompts,
        samples=1,
        max_new_tokens=config.rollout.max_new_tokens,
        steps=_STEPS,
        kl_coef=config.kl.coef,
        overrides=overrides,
    )


def main() -> None:
    parser = argparse.ArgumentParser("python -m scripts.benchmark.preset", description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="a tiny model and a few short rows")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        workload = preset_workload(options.tiny, folder)
        ours = run(Side("rlhf", "ours", workload), folder)
        ours.rate = matmul_rate(workload)
        # The plain side needs more memory, so ours is shown even if that one fails.
        print_comparison("gsm8k_ppo", {"rlhf": ours})
        plain = run(Side("transformers", "hf_ppo", workload), folder)
    plain.rate = ours.rate
    flops_per_token = sum(ours.flops) / sum(ours.response_tokens)
    plain.flops = [flops_per_token * tokens for tokens in plain.response_tokens]
    print_comparison("gsm8k_ppo", {"transformers": plain, "rlhf": ours})


if __name__ == "__main__":
    main()
