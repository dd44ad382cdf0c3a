"""Train a tiny checkpoint in four ways, and compare each run with stock transformers and peft.

A check raises `UserError` if the run is refused, and anything else if it is wrong.
"""

import functools
import json
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file

from rlhf.checkpoint.run_folder import read_log
from rlhf.config.loader import load_config
from rlhf.distributed.launch import apply_launcher
from rlhf.models.longrope import original_context
from rlhf.models.structure import headless, path_of
from rlhf.run.plan import open_trainer
from rlhf.run.settle import join_ranks
from tests.helpers import tiny
from tests.helpers.adapters import load_declared, load_stock_adapter
from tests.helpers.byte_models import assistant, user
from tests.helpers.families import family_config, save_family
from tests.helpers.running import critic_of, experience_of, policy_of

TOLERANCE = 2e-4
# The prompts pass the tiny sliding windows, and the responses pass LongRoPE's original context.
PROMPTS = ["Name a colour:", "Name a city:"]
PAIRS = [
    {"prompt": "Hi", "chosen": "Hello!", "rejected": "No"},
    {"prompt": "Two and two?", "chosen": "Four", "rejected": "Five, or so"},
]


class FamilyChecks:
    """The checks of one family, each in a run of two steps under `folder`.

    Attributes:
        capabilities: What the policy was found to be able to do, once `grpo` has run.
        adapts_experts: Whether the adapter reached stacked experts, once `lora` has run.
    """

    def __init__(self, family, folder):
        self.folder = Path(folder)
        self.base = save_family(family, self.folder / "base", **_least_depth(family))
        self.stock = load_declared(self.base)
        self.capabilities = None
        self.adapts_experts = False

    def grpo(self):
        with self._rl_trainer("grpo", "algorithm=grpo", "optim.lr=3e-3") as trainer:
            self.capabilities = policy_of(trainer).capabilities
            self._check_policy(trainer, load_declared)
        exported = transformers.AutoConfig.from_pretrained(self.folder / "grpo/final")
        assert exported.architectures == self.stock.config.architectures

    def lora(self):
        options = ["algorithm=grpo", "model.lora.rank=2", "optim.lr=1e-2", "kl.coef=0.01"]
        with self._rl_trainer("lora", *options) as trainer:
            self._check_policy(trainer, load_stock_adapter)
        assert abs(self._column("lora", "kl/ref")[0]) < TOLERANCE, "the reference is not the base"
        settings = json.loads((self.folder / "lora/final/adapter_config.json").read_text())
        self.adapts_experts = bool(settings["target_parameters"])
        has_experts = any("Experts" in type(module).__name__ for module in self.stock.modules())
        assert self.adapts_experts == has_experts, "the experts are left out"

    def critic(self):
        options = ["algorithm=ppo", "critic.kind=separate", "critic.lr=1e-2", "kl.coef=0"]
        with self._rl_trainer("critic", *options) as trainer:
            trunk = headless(load_declared(self.base))
            critic = critic_of(trainer)
            torch.testing.assert_close(critic.model.state_dict(), trunk.state_dict())
            trainer.run()
            episodes, batch = experience_of(trainer)
            trunk.load_state_dict(critic.model.state_dict())
        for episode, values in zip(episodes, batch.old_values, strict=True):
            hidden = _outputs(trunk, episode, "last_hidden_state")
            expected = critic.value_head(hidden)
            assert expected.abs().max() > 10 * TOLERANCE, "the critic has not learnt"
            _assert_close(values[: episode.length], expected, "the critic's values")

    def reward_model(self):
        pairs = tiny.write_rows(self.folder / "pairs.jsonl", PAIRS)
        held_out = tiny.write_rows(self.folder / "held_out.jsonl", [PAIRS[0] | {"prompt": "Hey"}])
        options = ["stage=reward_model", f"data.path={pairs}", f"data.eval_path={held_out}"]
        options += ["supervised.batch_size=2", "optim.lr=3e-3", "eval.every=2"]
        with self._trainer("reward_model", *options) as trainer:
            trainer.run()
        final = self.folder / "reward_model/final"
        score = stock_scorer(final, type(self.stock))
        chosen, rejected = (score("Hey", PAIRS[0][side]) for side in ("chosen", "rejected"))
        assert abs(chosen - rejected) > 10 * TOLERANCE, "the reward model has not learnt"
        logged = self._column("reward_model", "eval/score")[-1]
        _assert_close(logged, (chosen + rejected) / 2, "the exported reward model's scores")

        # The export must also serve as a run's reward, and as the start of its critic.
        options = [f"reward.model={final}", "reward.function=null", "data.chat=true"]
        options += ["critic.kind=separate", f"critic.name={final}", "kl.coef=0"]
        with self._rl_trainer("rewarded", *options) as trainer:
            episodes, _ = experience_of(trainer)
        for episode in episodes:
            prompt = next(prompt for prompt in PROMPTS if prompt in episode.prompt)
            _assert_close(episode.reward, score(prompt, episode.response), "the rewards")

    def _check_policy(self, trainer, load_export):
        for episode in trainer.source.collect(0).samples:
            _assert_close(episode.logprobs, _logprobs(self.stock, episode), "the loaded model")
        trainer.run()
        run = trainer.checkpoints.path
        gap = max(self._column(run.name, "policy/logprob_gap"))
        assert gap < TOLERANCE, f"the sampler and the trainer differ by {gap:.2g}"
        exported = load_export(run / "final")
        changes = []
        for episode in trainer.source.collect(2).samples:
            expected = _logprobs(exported, episode)
            _assert_close(episode.logprobs, expected, "the export")
            changes.append((expected - _logprobs(self.stock, episode)).abs().max())
        assert max(changes) > 10 * TOLERANCE, "the policy has not learnt"

    def _rl_trainer(self, name, *options):
        rows = tiny.write_rows(self.folder / "prompts.jsonl", [{"prompt": p} for p in PROMPTS])
        return self._trainer(
            name,
            f"data.path={rows}",
            "data.chat=false",
            "reward.function=tests.helpers.tiny:varied",
            "rollout.prompts=2",
            "rollout.samples=2",
            "rollout.max_new_tokens=4",
            "eval.every=0",
            *options,
        )

    def _trainer(self, name, *options):
        common = [f"model.name={self.base}", "hardware=cpu", "wandb.mode=disabled", "run.steps=2"]
        config = _cached_config(*common, f"run.dir={self.folder / name}", *options)
        return open_trainer(*join_ranks(config))

    def _column(self, run, metric):
        rows = read_log(self.folder / run / "metrics.jsonl")
        return [row[metric] for row in rows if metric in row]


def _least_depth(family):
    """Two layers will do, unless the config lists layers of several kinds."""
    settings = family_config(family).get_text_config().to_dict()
    lists = [value for value in settings.values() if isinstance(value, list | tuple)]
    if any(len(set(map(str, entries))) > 1 for entries in lists):
        return {}
    return {key: 2 for key in ("num_hidden_layers", "n_layer", "n_layers") if key in settings}


@functools.cache
def _cached_config(*arguments):
    """Composing a config takes as long as a tiny run, and a sweep reuses its folder."""
    return apply_launcher(load_config(list(arguments)))


def stock_scorer(folder, base_class):
    """Return a function that scores an exchange with an export, as the manual says to."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    config = transformers.AutoConfig.from_pretrained(folder)
    has_class = type(config) in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
    if has_class:
        model = load_declared(folder)
    else:
        language_model, report = base_class.from_pretrained(
            folder, attn_implementation="eager", output_loading_info=True
        )
        model = headless(language_model)
        trunk_path = path_of(language_model, model)
        assert not [name for name in report["missing_keys"] if name.startswith(trunk_path)]
        head = load_file(folder / "model.safetensors")["score.weight"][0]

    @torch.no_grad()
    def score(prompt, response):
        chat = [user(prompt), assistant(response)]
        tokens = tokenizer.apply_chat_template(chat, return_tensors="pt")["input_ids"]
        output = model(input_ids=tokens, use_cache=False)
        if has_class:
            return output.logits.item()
        return (output.last_hidden_state[0, -1] @ head).item()

    return score


@torch.no_grad()
def _outputs(model, episode, field):
    """Return the stock output before each action. Under LongRoPE, each prefix runs by itself."""
    tokens = torch.tensor([episode.tokens])
    if not original_context(model.config):
        return model(input_ids=tokens, use_cache=False)[field][0, episode.start - 1 : -1]
    ends = range(episode.start, len(episode.tokens))
    return torch.stack([model(input_ids=tokens[:, :end])[field][0, -1] for end in ends])


def _logprobs(model, episode):
    logprobs = _outputs(model, episode, "logits").log_softmax(-1)
    return logprobs[range(episode.length), episode.tokens[episode.start :]]


def _assert_close(found, expected, what):
    error = (torch.as_tensor(found) - torch.as_tensor(expected)).abs().max().item()
    assert error < TOLERANCE, f"{what} and stock transformers differ by {error:.2g}"
