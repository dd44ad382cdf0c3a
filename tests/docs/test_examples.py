"""The manual's examples, taken from their pages and run on a tiny model."""

import json
import re
import shlex
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import rlhf
from rlhf.algorithms import GAE
from rlhf.config.loader import load_config
from tests.helpers import tiny
from tests.helpers.running import ROOT, Run, experience_of, record_gradients, relative_error


def sections(page):
    parts = re.split(r"^## (.*)\n", (ROOT / page).read_text("utf-8"), flags=re.M)
    return dict(zip(parts[1::2], parts[2::2], strict=True))


EXAMPLES = sections("docs/extending.md")
EXAMPLES["Architecture"] = sections("docs/architecture.md")["Where an algorithm plugs in"]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def command_of(heading):
    """Save a section's files, and return its command's arguments."""
    text = EXAMPLES[heading]
    for name, code in re.findall(r'^```python title="(.*?)"\n(.*?)^```$', text, re.M | re.S):
        Path(name).write_text(code)
    (command,) = re.findall(r"^```sh\nrlhf train (.*?)^```$", text, re.M | re.S)
    return shlex.split(command.replace("\\\n", ""))


def example(heading):
    """Return the keys with which a section's command runs over the toy recipe."""
    arguments = command_of(heading)
    load_config([*arguments, "hardware=cpu"])  # They must suit the recipe that the page names too.
    return [*arguments[1:], "eval.every=0"]


def first_step(runs, *keys):
    with runs.trainer(*keys) as trainer:
        gradients = record_gradients(trainer)
        metrics = trainer.take_step(1).metrics
    return metrics, gradients[0]


def test_the_architectures_loss_has_the_gradient_of_ppos_first_update_at_its_scale(runs):
    keys = example("Architecture")
    metrics, found = first_step(runs, *keys)
    _, ppo = first_step(runs, "eval.every=0")
    halved = {name: ppo[name] / (2 if name.startswith("policy") else 1) for name in ppo}
    assert relative_error(found, halved) < 1e-5
    assert metrics["policy/logprob"] < 0


def test_an_entropy_floor_that_is_never_reached_is_an_entropy_bonus(runs):
    name, _, *rest = example("The entropy")
    metrics, found = first_step(runs, name, "algorithm.loss.nats=5", *rest)
    assert metrics["policy/shortfall"] == pytest.approx(5 - metrics["policy/entropy"], rel=1e-5)
    assert relative_error(found, first_step(runs, "algorithm.entropy_coef=1", *rest)[1]) < 1e-5


def test_a_loss_finds_the_tokens_that_repeat(runs):
    with runs.trainer(*example("The tokens"), "rollout.prompts=16") as trainer:
        responses = [each.tokens[each.start :] for each in trainer.source.collect(0).episodes]
        metrics = trainer.take_step(1).metrics
    repeats = sum(ids[at] == ids[at - 1] for ids in responses for at in range(1, len(ids)))
    assert repeats > 0
    assert metrics["policy/repeats"] == pytest.approx(repeats / sum(map(len, responses)))


def test_an_advantage_weights_each_response_by_its_column(runs):
    rows = [f"{row['prompt']},{number % 3}" for number, row in enumerate(tiny.toy_rows())]
    Path("graded.csv").write_text("\n".join(["prompt,importance", *rows]))
    with runs.trainer(*example("The data's columns")) as trainer:
        experience = trainer.make_experience(trainer.source.collect(0))
    found = experience.batch.gather_padded()
    plain = GAE.__call__(trainer.advantage, found)
    cells = [each.transcript.columns["importance"] for each in experience.samples]
    weights = torch.tensor([float(cell) for cell in cells])
    assert len(weights.unique()) > 1
    torch.testing.assert_close(found.advantages, plain * weights[:, None])


@pytest.mark.slow
def test_a_loss_narrows_its_clip_with_the_step(runs):
    shared = ["update.epochs=2", "optim.lr=0.002", "rollout.prompts=16"]
    found = runs.train(*example("The step"), *shared).column("policy/clip_fraction")
    plain = runs.train("algorithm.loss.dual_clip=null", "eval.every=0", *shared)
    assert found[0] == plain.column("policy/clip_fraction")[0]
    assert found[1] > plain.column("policy/clip_fraction")[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("heading", "read"),
    [
        ("State that survives a resume", lambda t: [t.advantage.mean, t.updater.loss.mean]),
        ("The KL controller", lambda t: [t.kl.coef - 0.02, t.kl.highest - 1]),
    ],
    ids=["an advantage and a loss", "a KL controller"],
)
def test_state_survives_a_resume(runs, heading, read):
    keys = [*example(heading), "optim.lr=0.05"]
    with runs.trainer(*keys, name="run") as trainer:
        trainer.run()
        state = read(trainer)
    assert all(state)
    with runs.trainer(*keys, "run.steps=3", name="run") as trainer:
        assert read(trainer) == state


def test_a_reward_pays_each_token_that_is_new(runs):
    with runs.trainer(*example("A reward for each token")) as trainer:
        episodes, batch = experience_of(trainer)
    for episode, rewards in zip(episodes, batch.rewards, strict=True):
        ids = episode.tokens[episode.start :]
        assert set(rewards.nonzero()[:, 0].tolist()) == {ids.index(token) for token in ids}
        assert episode.reward == len(set(ids))


def test_a_head_of_two_layers_is_trained(runs):
    _, gradients = first_step(runs, *example("The critic's head"))
    assert gradients["critic.head.0.weight"].shape == (64, 32)
    assert gradients["critic.head.0.weight"].any()


def test_the_kl_starts_again_from_a_new_reference(runs):
    kls = runs.train(*example("A new reference"), "run.steps=3").column("kl/ref")
    assert [abs(kl) < 1e-5 for kl in kls] == [True, False, True]


def test_every_example_of_the_page_has_a_test():
    source = Path(__file__).read_text("utf-8")
    assert [heading for heading in EXAMPLES if f'("{heading}"' not in source] == []


@pytest.mark.parametrize(
    ("page", "blocks", "result"),
    [
        ("README.md", [0], "final"),
        ("docs/loop.md", [0, 1], "final"),
        ("docs/loop.md", [0, 2], "runs/brief/final"),
    ],
)
def test_a_loop_trains_and_saves(toy, page, blocks, result):
    recipe = json.loads(Path(toy[0].partition("=")[2]).read_text())
    model = recipe["model"]["name"]
    found = re.findall(r"^```python\n(.*?)^```$", (ROOT / page).read_text("utf-8"), re.M | re.S)
    code = "\n".join(found[number] for number in blocks).replace("distilbert/distilgpt2", model)
    code = code.replace("builtin:review_openings", recipe["data"]["path"])
    exec(re.sub(r"size=\d+, steps=\d+", "size=4, steps=1", code), {})
    weights = load_file(f"{result}/model.safetensors")
    assert relative_error(weights, load_file(f"{model}/model.safetensors")) > 0
    if result != "final":
        assert len(Run(Path("runs/brief")).column("eval/reward")) == 2


def test_the_api_reference_has_every_name_of_the_package():
    shown = re.findall(r"^::: rlhf\.(\w+)$", (ROOT / "docs/api.md").read_text("utf-8"), re.M)
    assert set(rlhf.__all__) <= set(shown)
