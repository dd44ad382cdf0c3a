"""A teacher may have more tokens than the policy, and may end its responses with another one."""

from contextlib import ExitStack

import pytest
import torch

from tests.distillation import slow_distillation as slow
from tests.helpers import tiny
from tests.helpers.fake_vllm import FakeVllm

ADDED = tiny.VOCABULARY  # the id of the teacher's <turn>
USER = tiny.SPECIAL.index("<user>")
WAYS = ["sampled", "full", "served"]


def first_step(runs, distill, way, teacher, *options):
    with ExitStack() as stack:
        keys = [f"teacher.name={teacher}", f"teacher.form={way}"]
        if way == "served":
            server = FakeVllm(teacher)
            stack.callback(server.stop)
            keys = ["teacher.name=base", f"teacher.url={server.url}"]
        trainer = stack.enter_context(runs.trainer(*distill, *keys, "rollout.prompts=8", *options))
        episodes, _, metrics = slow.first_step(trainer)
    return episodes, metrics["teacher/kl"]


def save_teacher(folder, model, eos):
    tokenizer = tiny.make_tokenizer([*tiny.WORDS, "<turn>"], chat=True, eos=eos)
    model.config.eos_token_id = model.generation_config.eos_token_id = tokenizer.eos_token_id
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
def test_a_teacher_that_only_adds_tokens_scores_the_policys(runs, distill, tmp_path, way):
    model = tiny.make_model(vocab_size=ADDED + 4, seed=3)
    teacher = save_teacher(tmp_path / "teacher", model, "<eos>")
    policy = tiny.save_model(tmp_path / "policy", vocab_size=ADDED + 4)
    episodes, found = first_step(runs, distill, way, teacher, f"model.name={policy}")
    # To the policy the id of <turn> is padding, which it must not be taught to write.
    assert any(ADDED in episode.tokens for episode in episodes)
    expected = []
    for episode in episodes:
        if way == "served":  # which is sent a known id in the place of padding
            model.config.vocab_size = ADDED
        for token, ours, theirs, _ in slow.actions_of(episode, slow.load(policy), model):
            if way == "full":
                expected.append(
                    slow.divergence(ours[:ADDED].softmax(0), theirs[:ADDED].softmax(0), 1)
                )
            elif token >= ADDED:
                expected.append(torch.tensor(20.0))
            else:
                expected.append(ours.log_softmax(0)[token] - theirs.log_softmax(0)[token])
    assert found == pytest.approx(sum(expected).item() / len(expected), abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("way", "options"),
    [
        *((way, []) for way in WAYS),
        ("sampled", ["rollout.top_k=12"]),
        ("sampled", ["env.name=tests.helpers.rank_worker:Opening", "rollout.max_new_tokens=16"]),
    ],
)
@pytest.mark.parametrize("stops", [[tiny.EOS], [tiny.EOS, USER]])
def test_a_teacher_that_differs_only_in_its_eos_has_nothing_to_teach(
    runs, distill, tmp_path, way, options, stops
):
    """The teacher is the policy, but writes <turn> wherever that would stop."""
    policy, teacher = policy_and_teacher(stops)
    policy.save_pretrained(tmp_path / "policy")
    tiny.make_tokenizer(chat="env.name" in str(options)).save_pretrained(tmp_path / "policy")
    folder = save_teacher(tmp_path / "teacher", teacher, "<turn>")
    episodes, kl = first_step(runs, distill, way, folder, f"model.name={tmp_path}/policy", *options)
    assert {token for episode in episodes for token in episode.tokens[episode.start :]} >= {*stops}
    assert kl == pytest.approx(0, abs=1e-4)


def policy_and_teacher(stops):
    """Each has a constant first feature, through which it bans the other's ends."""
    models = []
    for is_teacher in (False, True):
        model = tiny.make_model(
            "gpt2", vocab_size=ADDED + 1, tie_word_embeddings=False, eos_token_id=stops
        )
        head, norm = model.lm_head.weight.data, model.transformer.ln_f
        norm.weight.data[0], norm.bias.data[0] = 0, 1
        head[stops] = head[tiny.EOS].clone()
        head[stops, 0] = 1.8
        head[ADDED] = head[tiny.EOS]
        head[ADDED, 0] += torch.tensor(len(stops)).log()
        head[stops if is_teacher else ADDED, 0] = -40
        models.append(model)
    return models
