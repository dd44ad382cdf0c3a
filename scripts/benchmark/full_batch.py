"""What admission by pages and carry-over gain in sampling, on responses of log-normal lengths.

python -m scripts.benchmark.full_batch [--timed] [--prompts 32 --samples 8 --cache-rows 64]
"""

import argparse
import math
import random
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import rlhf
from rlhf.inference.engine import DecodeEngine
from rlhf.inference.sampling import Response, StopRule
from scripts.benchmark import random_inputs

MEDIAN, LIMIT = 100, 1000
_COUNTED = {"steps": 12, "prompts": 32, "samples": 8, "cache_rows": 64, "width": 8, "layers": 1}
_TIMED = {"steps": 6, "prompts": 16, "samples": 4, "cache_rows": 16, "width": 384, "layers": 2}


@dataclass(frozen=True)
class DrawnLengths(StopRule):
    """Ends each response at a length that its prompt and its seed have drawn.

    Attributes:
        sigma: The deviation of the length's logarithm between prompts, and within one.
    """

    sigma: tuple[float, float] = (0.0, 0.0)

    def extend(self, response: Response, token: int, logprob: float) -> bool:
        if response.ending is not None:
            return False
        super().extend(response, token, logprob)
        if (length := vars(response).get("length")) is None:
            seeds = (hash(tuple(response.prompt)), response.seed)
            shift = sum(
                random.Random(s).gauss(0, d) for s, d in zip(seeds, self.sigma, strict=True)
            )
            length = vars(response)["length"] = MEDIAN * math.exp(shift)
        if len(response.tokens) >= length:
            response.ending = "stop"
        return response.ending is not None


def measure(policy: rlhf.Policy, options: dict[str, Any], args: argparse.Namespace) -> list[float]:
    """Return the decode steps for each trained response, and the seconds for 1,000 tokens."""
    generator = rlhf.Generator(policy, LIMIT, **options)
    engine = generator.sampler
    assert isinstance(engine, DecodeEngine)
    engine.cache_rows = args.cache_rows
    engine._stop = DrawnLengths(LIMIT, frozenset(), sigma=args.sigma)
    decode, num_steps = engine.steps.step, 0

    def counting(*arguments: Any) -> Any:
        nonlocal num_steps
        num_steps += 1
        return decode(*arguments)

    engine.steps.step = counting
    questions = random_inputs.questions((args.steps + 4) * args.prompts)
    prompts = rlhf.Prompts.load([{"prompt": each} for each in questions], policy)
    reward = rlhf.Reward(lambda completions: [0.0] * len(completions))
    lengths, started = [], time.perf_counter()
    for batch in prompts.batches(args.prompts, args.steps):
        rollout = rlhf.collect(generator, reward, batch, args.samples)
        lengths += [outcome.length for outcome in rollout.outcomes]
    num_tokens = sum(lengths) + rollout.metrics.get("rollout/carried_tokens", 0)
    return [num_steps / len(lengths), 1000 * (time.perf_counter() - started) / num_tokens]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--timed", action="store_true", help="a larger model, and smaller steps")
    for name in _COUNTED:
        parser.add_argument("--" + name.replace("_", "-"), type=int)
    parser.add_argument("--sigma", type=float, nargs=2, default=[0.6, 0.5])
    parser.set_defaults(**(_TIMED if parser.parse_args().timed else _COUNTED))
    args = parser.parse_args()
    sides: dict[str, dict[str, Any]] = {
        f"{args.cache_rows} rows": {"max_rows": args.cache_rows},
        "by pages": {},
        "by pages, carry-over": {"carry_over": True},
    }
    width, layers = args.width, args.layers
    shape = {"vocab_size": 1024, "hidden_size": width, "intermediate_size": 4 * width}
    shape |= {"num_hidden_layers": layers, "num_attention_heads": max(width // 128, 1)}
    with tempfile.TemporaryDirectory() as folder:
        model = random_inputs.save_model(Path(folder), shape | {"num_key_value_heads": 1})
        policy = rlhf.Policy.load(model, rlhf.World())
        before = None
        for name, options in sides.items():
            steps, seconds = found = measure(policy, options, args)
            before = before or found
            line = f"{name:21} {steps:6.2f} decode steps a response ({steps / before[0]:.2f})"
            if args.timed:
                line += f", {seconds:.3f} s for 1,000 tokens ({seconds / before[1]:.2f})"
            print(line, flush=True)
            before = found
        print("In brackets is the share of the line above.")


if __name__ == "__main__":
    main()
