"""The reference's scores for each prompt, kept on disk so that other runs need not sample them."""

import hashlib
import json
from typing import Any

from rlhf.config.schema import EnvConfig, RewardConfig, RolloutConfig
from rlhf.utils.cache import cache_folder
from rlhf.utils.files import writing

FORMAT_VERSION = 1
# The options that decide what a sample scores. They are part of the format: with any other list,
# stored caches would no longer be found.
_REWARD_OPTIONS = (
    *("function", "kwargs", "model", "label", "url", "judge", "rubric", "terms"),
    *("on_failure", "failure_score", "normalize", "clip", "min_length"),
    *("unfinished_score", "unfinished_penalty", "mask_unfinished"),
    *("overlong_buffer", "overlong_factor"),
)
_ENV_OPTIONS = (
    *("name", "kwargs", "tools", "max_turns", "max_turn_tokens"),
    *("timeout_seconds", "count", "steps"),
)


def cache_key(
    *,
    model_fingerprint: str,
    data_fingerprint: str,
    reward_fingerprint: str,
    reward: RewardConfig,
    env: EnvConfig | None,
    rollout: RolloutConfig,
    is_bf16: bool,
    samples: int,
) -> str:
    """Return a digest of all that the scores depend on. `env` is None without a conversation."""
    scoring: list[Any] = [reward_fingerprint]
    scoring.append({name: getattr(reward, name) for name in _REWARD_OPTIONS})
    if env is not None:
        scoring.append({name: getattr(env, name) for name in _ENV_OPTIONS})
    sampling = [rollout.temperature, rollout.max_new_tokens, rollout.stop, is_bf16]
    if rollout.is_truncated:  # Other keys stay as they were stored.
        sampling += [rollout.top_p, rollout.top_k]
    parts = [model_fingerprint, data_fingerprint, scoring, sampling, samples]
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:24]


class VStarCache:
    """A file with a line of JSON for each prompt."""

    def __init__(self, key: str) -> None:
        self.path = cache_folder() / "vstar" / f"v{FORMAT_VERSION}-{key}.jsonl"

    def read(self) -> list[tuple[int, list[float]]]:
        """Return the index and the scores of each stored prompt."""
        if not self.path.exists():
            return []
        entries = []
        for line in self.path.read_bytes().splitlines():
            try:
                entry = json.loads(line)
            except ValueError:
                continue  # a kill cut it off, and that prompt is sampled again
            entries.append((entry["index"], entry["scores"]))
        return entries

    def append(self, scores_by_index: dict[int, list[float]]) -> None:
        """Store more prompts."""
        # Each entry starts a line of its own, whatever a killed run left at the end of the file.
        text = "".join(
            "\n" + json.dumps({"index": index, "scores": scores})
            for index, scores in scores_by_index.items()
        )
        with writing(self.path):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("ab", buffering=0) as file:
                file.write(text.encode())
