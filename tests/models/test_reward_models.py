"""A reward model reads a response as it was trained to, whatever the policy's format."""

import json
import random
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
import yaml
from tokenizers import processors
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from rlhf import evaluate, export
from rlhf.comparison.reward_models import beats_length, reward_model_lines
from rlhf.config.schema import DataConfig, RewardSource
from rlhf.core.evaluator import mean_with_error
from rlhf.data.episode import Episode, Transcript
from rlhf.data.examples import ExampleEncoder
from rlhf.data.prompts import encode_prompts
from rlhf.data.reading import Reading
from rlhf.data.schemas import Fields
from rlhf.data.tables import Row
from rlhf.distributed.world import World
from rlhf.errors import UserError
from rlhf.models.loading.pretrained import Pretrained
from rlhf.rewards.fluency import Fluency
from rlhf.rewards.model import ModelScorer
from rlhf.supervised.reward_model import reward_model_measures
from scripts import pipeline
from tests.helpers import tiny
from tests.helpers.byte_models import byte_tokenizer
from tests.helpers.running import ROOT

ENCODERS = {
    "bert": {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4},
    "roberta": {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4},
    "distilbert": {"dim": 32, "n_layers": 2, "n_heads": 4, "hidden_dim": 48},
}


def save_encoder(folder, family="bert", labels=None, context=64):
    """An encoder with no EOS, whose tokenizer marks the second text of a pair."""
    tokenizer = tiny.make_tokenizer(eos=None)
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<bos> $A <user>",
        pair="<bos> $A <user> $B:1 <user>:1",
        special_tokens=[("<bos>", 1), ("<user>", 4)],
    )
    names = ["input_ids", "attention_mask", *["token_type_ids"] * (family == "bert")]
    tokenizer.init_kwargs["model_input_names"] = tokenizer.model_input_names = names
    tokenizer.model_max_length = context
    settings = {"vocab_size": tiny.VOCABULARY, "pad_token_id": 0, "eos_token_id": None}
    settings |= {"intermediate_size": 48, "initializer_range": 0.15, "num_labels": labels or 2}
    config = transformers.AutoConfig.for_model(family, **settings | ENCODERS[family])
    torch.manual_seed(0)
    kind = AutoModelForSequenceClassification if labels else transformers.AutoModel
    kind.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def train_scorer(runs, model, *options, **names):
    stage = tiny.stage_of(runs.toy, "reward_model")
    return runs.train(stage, f"model.name={model}", "optim.lr=3e-3", *options, **names)


def rows_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def scores_of(runs, folder, rows, *options):
    """Return each pair's scores as training's own evaluation gives them."""
    data, output = (
        runs.folder / f"{kind}-{len(list(runs.folder.iterdir()))}.jsonl" for kind in "do"
    )
    tiny.write_rows(data, rows)
    arguments = [f"run.dir={folder}", f"data.eval_path={data}", "data.hold_out=rows", *options]
    assert evaluate.main([*arguments, "--output", str(output)]) == 0
    return rows_of(output)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["chat", "text", "text_despite_a_template", "pair"])
def test_a_score_in_ppo_equals_that_in_training_for_a_chat_and_a_plain_policy(runs, tmp_path, kind):
    plain = tiny.save_model(tmp_path / "plain")
    chat = tiny.save_model(tmp_path / "chat", tokenizer=tiny.make_tokenizer(chat=True))
    start = save_encoder(tmp_path / "bert") if kind == "pair" else plain if kind == "text" else chat
    options = ["reward.format=text"] * (kind == "text_despite_a_template")
    scorer = train_scorer(runs, start, *options)
    stored = json.loads((scorer.path / "final/config.json").read_text())["reward_format"]
    assert stored["format"] == kind.partition("_")[0]

    # A checkpoint knows its format as well as an export does.
    for policy, model in ((plain, scorer.path / "final"), (chat, scorer.checkpoints[-1])):
        options = [f"model.name={policy}", f"reward.model={model}", "run.steps=1", "eval.every=0"]
        samples = runs.train(*options).samples
        lead = " " * (policy == chat)  # as the responses of its training have
        rows = [
            {"prompt": each["prompt"], "chosen": lead + each["response"], "rejected": " a"}
            for each in samples
        ]
        expected = [row["chosen_score"] for row in scores_of(runs, scorer.path, rows)]
        assert max(expected) - min(expected) > 1e-3
        assert [each["reward"] for each in samples] == pytest.approx(expected, abs=1e-5)


def fields(row, data=DataConfig()):  # noqa: B008
    return Fields(Row(row, "a row"), data)


def read_in_ppo(reading, policy_data, prompt, response):
    tokenizer = byte_tokenizer()
    (prompt,) = encode_prompts(tokenizer, [fields({"prompt": prompt}, policy_data)], policy_data)
    reply = [{"role": "assistant", "content": response}]
    return reading.encode(tokenizer, reading.question(prompt), reply, prompt.messages is None)


def read_in_training(row, data):
    reading = Reading.of_pairs([fields(row, data)], data, byte_tokenizer(), "auto", False)
    encoder = ExampleEncoder(byte_tokenizer(), frozenset(), reading=reading)
    return reading, encoder.scored_pairs([fields(row, data)], data)[0].responses[0].tokens[:-1]


@pytest.mark.parametrize("chat", [None, False])
def test_a_model_trained_on_transcripts_is_given_a_transcript_and_no_chat_markup(chat):
    start = "\n\nHuman: q1\n\nAssistant:"
    row = {"chosen": start + " yes", "rejected": start + " no"}
    reading, tokens = read_in_training(row, DataConfig())
    assert byte_tokenizer().decode(tokens) == row["chosen"]
    assert read_in_ppo(reading, DataConfig(chat=chat), "q1", "yes") == tokens
    assert (
        read_in_ppo(reading, DataConfig(chat=chat), start, "yes" if chat is None else " yes")
        == tokens
    )


@pytest.mark.parametrize("lead", ["", " ", "\n"])
def test_a_chat_reply_is_joined_to_its_prompt_as_the_responses_of_training_were(lead):
    row = {"prompt": "q1", "chosen": lead + "yes", "rejected": lead + "no"}
    reading, tokens = read_in_training(row, DataConfig(chat=False))
    assert read_in_ppo(reading, DataConfig(system_prompt="Be brief."), "q1", "yes") == tokens


@pytest.mark.parametrize(
    "policy", [{"chat": False}, {"template": "Now: {prompt}", "system_prompt": "Be brief."}]
)
def test_the_wording_of_training_replaces_that_of_the_policy(policy):
    wording = {"template": "Q: {prompt}", "system_prompt": "Judge."}
    row = {"prompt": "q1", "chosen": "yes", "rejected": "no"}
    _, tokens = read_in_training(row, DataConfig(**wording))
    assert read_in_ppo(Reading("chat", **wording), DataConfig(**policy), "q1", "yes") == tokens


@pytest.mark.slow
def test_a_cross_encoder_is_given_a_pair_and_the_dry_run_shows_it(runs, tmp_path):
    folder = save_encoder(tmp_path / "ranker", labels=1)
    model, tokenizer = (
        AutoModelForSequenceClassification.from_pretrained(folder),
        AutoTokenizer.from_pretrained(folder),
    )
    for sample in runs.train(f"reward.model={folder}", "run.steps=1", "eval.every=0").samples:
        pair = tokenizer([sample["prompt"]], [sample["response"]], return_tensors="pt")
        assert pair["token_type_ids"].any()
        assert sample["reward"] == pytest.approx(model(**pair).logits.item(), abs=1e-5)
    output = runs.train(f"reward.model={folder}", "run.dry=true").output
    assert "reads a pair of texts" in output
    assert re.search(r"<bos> b c d [a-j ]+ <user> (<unk> )+<user>", output)


def scorer_of(folder, **options):
    return ModelScorer(Pretrained(folder, "reward.model"), RewardSource(**options), World("cpu"))


def exchange(prompt, response):
    (prompt,) = encode_prompts(tiny.make_tokenizer(), [fields({"prompt": prompt})], DataConfig())
    return prompt, Episode([], [], [], transcript=Transcript(response=response))


def test_a_foreign_model_gets_the_format_of_its_kind_unless_told_otherwise(tmp_path):
    chat = tiny.save_classifier(tmp_path / "chat", tokenizer=tiny.make_tokenizer(chat=True))
    labeller = save_encoder(tmp_path / "labeller", labels=2)
    pair = exchange("a", " b")
    assert scorer_of(chat).reads(*pair) == "<bos> <user> a <eos> <assistant> b <eos>"
    assert scorer_of(chat, format="text").reads(*pair) == "<bos> a b"
    assert scorer_of(chat, format="policy").reads(*pair) == "<bos> a b"
    assert scorer_of(labeller, label="1").reads(*pair) == "<bos> a b <user>"
    with pytest.raises(UserError, match="has no chat template"):
        scorer_of(labeller, label="1", format="chat")


@pytest.mark.slow
def test_a_prompt_too_long_for_the_model_is_refused_at_the_start_unless_it_may_be_cut(
    runs, tmp_path
):
    rows = [{"prompt": "a"}] * 7 + [{"prompt": " ".join("b" * 70)}]
    options = [f"reward.model={save_encoder(tmp_path / 'rm', labels=1)}", "eval.every=0"]
    options += [f"data.path={tiny.write_rows(tmp_path / 'rows.jsonl', rows)}", "data.shuffle=false"]
    assert "reward.truncate=true" in runs.refusal(*options, name="refused")
    assert not (tmp_path / "refused").exists()
    assert len(runs.train(*options, "reward.truncate=true").column("reward/mean")) == 2


def test_a_response_too_long_in_the_models_own_tokens_stops_no_run(runs, tmp_path, monkeypatch):
    # The start of the run then sees room, as it would with a finer tokenizer than the policy's.
    monkeypatch.setattr(ModelScorer, "check_rows", lambda *_: None)
    rows = [{"prompt": "a"}] * 7 + [{"prompt": " ".join("b" * 70)}]
    options = [f"reward.model={save_encoder(tmp_path / 'rm', labels=1)}", "eval.every=0"]
    options += [f"data.path={tiny.write_rows(tmp_path / 'rows.jsonl', rows)}", "rollout.prompts=8"]
    run = runs.train(*options, "run.steps=1")
    assert run.column("reward/failures")[0] > 0
    assert "1 responses have no reward" in run.output


@pytest.mark.parametrize(
    ("format", "expected"),
    [("text", "<bos> e f g h <user>"), ("pair", "<bos> a b <user> h <user>")],
)
def test_a_text_that_outgrows_the_model_is_a_failure_or_keeps_its_response_when_cut(
    tmp_path, format, expected
):
    folder = save_encoder(tmp_path, labels=1, context=6)
    exchanges = [exchange("a b c d e f g", " h"), exchange("a", " h")]
    for truncate in (False, True):
        scorer = scorer_of(folder, format=format, truncate=truncate)
        scorer.model = SimpleNamespace(score=lambda sequences: [1.0] * len(sequences))
        long, short = scorer.score(*zip(*exchanges, strict=True), 0)
        assert (long.score, short.score) == (1.0 if truncate else None, 1.0)
        assert ("reward.truncate=true" in str(long.failure)) != truncate
    assert scorer.reads(*exchanges[0]) == expected


@pytest.mark.slow
def test_pairs_need_no_prompt_and_a_start_that_they_share_by_chance_is_none(runs, tmp_path):
    rows = [{"chosen": f"b c a {word}", "rejected": f"b c e {word}"} for word in tiny.WORDS]
    rows += [{"chosen": "a b", "rejected": "e b"}, {"chosen": "a", "rejected": ""}]
    tiny.write_rows(tmp_path / "train.jsonl", rows[:5] + rows[-1:])
    tiny.write_rows(tmp_path / "validation.jsonl", rows[5:-1])
    options = [f"data.path={tmp_path}/train.jsonl", f"data.eval_path={tmp_path}/validation.jsonl"]
    run = train_scorer(runs, tiny.save_model(tmp_path / "model"), *options)
    assert (run.column("eval/prompts")[0], run.column("eval/dropped")[0]) == (6, 0)


@pytest.mark.parametrize("chat", [False, True])
@pytest.mark.parametrize("kind", ["scored_pairs", "pairs"])
def test_an_empty_response_is_a_response(kind, chat):
    encoder = ExampleEncoder(tiny.make_tokenizer(chat=chat), frozenset([tiny.EOS]))
    row = fields({"prompt": "a b", "chosen": " c", "rejected": ""})
    chosen, rejected = getattr(encoder, kind)([row], DataConfig())[0].responses
    assert rejected.tokens == [token for token in chosen.tokens if token != 8]
    assert rejected.length == 1


def test_two_exchanges_with_different_prompts_are_each_read_whole():
    sides = {
        side: [{"role": "user", "content": question}, {"role": "assistant", "content": "c"}]
        for side, question in (("chosen", "a"), ("rejected", "b"))
    }
    tokenizer = tiny.make_tokenizer(chat=True)
    (example,) = ExampleEncoder(tokenizer, frozenset()).scored_pairs([fields(sides)], DataConfig())
    texts = [tokenizer.decode(each.tokens[:-1]) for each in example.responses]
    assert texts == [f"<bos> <user> {word} <eos> <assistant> c <eos>" for word in "ab"]


@pytest.mark.slow
def test_a_new_heads_scores_start_at_zero_however_large_the_states_are(runs, tmp_path):
    model = tiny.make_model("gpt2")
    model.transformer.ln_f.bias.data += 200
    model.save_pretrained(tmp_path)
    tiny.make_tokenizer().save_pretrained(tmp_path)
    start = train_scorer(runs, tmp_path, "run.steps=1").metrics[0]
    assert (start["eval/score"], start["eval/loss"]) == pytest.approx((0, 0.6931), abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "rank"), [("bert", 0), ("distilbert", 4), ("roberta", 0)])
def test_an_encoder_learns_resumes_and_scores_alike_in_stock_transformers(
    runs, tmp_path, family, rank
):
    options = [save_encoder(tmp_path / "encoder", family), f"model.lora.rank={rank}"]
    train_scorer(runs, *options, "run.steps=3", name="run")
    run = train_scorer(runs, *options, "run.steps=8", name="run")
    assert (run.column("eval/score")[0], run.column("eval/accuracy")[-1]) == (0, 1)
    torch.testing.assert_close(
        run.tensors(), train_scorer(runs, *options, "run.steps=8").tensors(), rtol=0, atol=0
    )

    rows = [{"prompt": "a b", "chosen": " c a", "rejected": " e" * n} for n in (3, 4)]
    found = scores_of(runs, run.path, rows)[0]
    assert export.main([str(run.checkpoints[-1]), str(tmp_path / "export")]) == 0
    for folder in (run.path / "final", tmp_path / "export"):
        code = (folder / "README.md").read_text().partition("```python\n")[2].partition("```")[0]
        code = re.sub("(?m)^name = .*", f"name = {str(folder)!r}", code)
        code = code.replace("Your prompt", "a b").replace("A response to score", " e e e")
        exec(code, variables := {})
        assert variables["score"] == pytest.approx(found["rejected_score"], abs=1e-5)


@pytest.mark.slow
def test_an_encoder_trains_alike_when_sharded_and_can_be_planned(runs, tmp_path, process_group):
    model = save_encoder(tmp_path / "encoder", "distilbert")
    expected = train_scorer(runs, model).column("eval/gap")
    stage = [tiny.stage_of(runs.toy, "reward_model"), f"model.name={model}", "optim.lr=3e-3"]
    with runs.trainer(*stage, "parallel.mode=fsdp2") as trainer:
        trainer.step()
        trainer.step()
        assert trainer.evaluator.evaluate()[0]["eval/gap"] == pytest.approx(expected[-1], rel=1e-3)
    output = train_scorer(runs, model, "run.dry=true").output
    assert "reads a pair of texts" in output
    assert re.search(r"<bos> b c d [a-j ]+ <user> f a[ a]* <user>", output)
    assert "GB" in output or "MB" in output


def test_a_format_without_a_reward_model_is_refused(runs):
    assert "apply to reward.model only" in runs.refusal("reward.format=chat")


def test_the_measures_are_those_worked_out_by_hand():
    gaps = [2.0, 2.0, 2.0, -2.0]
    found = reward_model_measures(gaps, [1, 1, 1, 0], [-3, -3, -3, 3], "abcd", "")
    sure = torch.tensor(2.0).sigmoid().item()
    assert found == pytest.approx(
        {
            "longer_wins": 0.25,
            "lead_over_length": 0,  # It does just what "the shorter one wins" does.
            "lead_over_length_stderr": 0,
            "length_correlation": -1,
            "confidence": sure,
            "calibration_error": sure - 0.75,
        }
    )


def measured(wins, extra_tokens, prompts):
    gaps = [2 * win - 1 for win in wins]
    metrics = {"eval/examples": len(wins), "eval/prompts": len(set(prompts))}
    metrics |= mean_with_error("eval/accuracy", wins, prompts)
    return metrics | reward_model_measures(gaps, wins, extra_tokens, prompts, "eval/")


def test_a_model_as_good_as_length_is_seldom_said_to_beat_it_though_prompts_repeat():
    rng = random.Random(0)

    def beats(skill):
        draws = [(rng.random() < skill, rng.random() < 0.7) for _ in range(40)] * 5
        extra = [1 if longer else -1 for _, longer in draws]
        return beats_length(measured([int(win) for win, _ in draws], extra, [*range(40)] * 5))

    assert sum(beats(0.7) for _ in range(300)) <= 15
    assert sum(beats(0.97) for _ in range(100)) >= 85


def test_a_perfect_score_on_few_pairs_has_a_wide_interval_and_beats_nothing():
    first, second, _ = reward_model_lines(measured([1] * 4, [0] * 4, "abcd"))
    assert "1.00 of 4 held-out pairs right (95% interval 0.51 to 1.00)" in first
    assert "no better than" in second


@pytest.mark.slow
def test_a_model_that_only_knows_length_is_told_so_and_so_is_a_run_on_it(runs, tmp_path):
    rows = [row | {"chosen": " a a a", "rejected": " a"} for row in tiny.toy_rows(100)]
    data = f"data.path={tiny.write_rows(tmp_path / 'rows.jsonl', rows)}"
    run = train_scorer(runs, tiny.save_model(tmp_path / "model"), data)
    assert '"the longer one wins" gets 1.00' in run.output
    for text in (run.output, (run.path / "report.html").read_text()):
        assert "no better than that length baseline" in text
    assert (
        "no better than their lengths"
        in runs.train(f"reward.model={run.path}/final", "run.dry=true").output
    )


@pytest.mark.slow
def test_a_run_from_before_formats_goes_on_reading_as_it_did(runs, tmp_path):
    scorer = tiny.save_classifier(tmp_path / "rm", tokenizer=tiny.make_tokenizer(chat=True))
    options = [f"reward.model={scorer}", "eval.every=0"]
    run = runs.train(*options, "reward.format=policy", "run.steps=1", name="run")
    stored = yaml.safe_load((run.path / "config.yaml").read_text())
    del stored["reward"]["format"], stored["reward"]["truncate"]
    (run.path / "config.yaml").write_text(yaml.safe_dump(stored))
    expected = runs.train(*options, "reward.format=text").column("reward/mean")
    assert runs.train(*options, name="run").column("reward/mean") == expected


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_a_released_reward_model_gives_its_scores(runs, tmp_path, monkeypatch, release):
    shutil.copytree(ROOT / f"tests/fixtures/release-{release}", tmp_path / "old")
    monkeypatch.chdir(tmp_path / "old")
    final = "stored/reward_model/final"
    model, tokenizer = (
        AutoModelForSequenceClassification.from_pretrained(final),
        AutoTokenizer.from_pretrained(final),
    )
    for name in (final, "stored/reward_model/checkpoints/step-000002"):
        for each in runs.train(f"reward.model={name}", "run.steps=1", "eval.every=0").samples:
            tokens = tokenizer(each["prompt"] + each["response"], return_tensors="pt")
            assert each["reward"] == pytest.approx(model(**tokens).logits.item(), abs=1e-5)


def test_fluency_is_the_mean_log_probability_of_the_response(tmp_path):
    folder = tiny.save_model(tmp_path)
    found = Fluency(folder)(prompts=["a b", "a b c", "a"], completions=[" c d", " e", ""])
    model = tiny.make_model()
    for score, tokens, start in zip(
        found, ([1, 6, 7, 8, 9], [1, 6, 7, 8, 10], [1, 6, 2]), (3, 4, 2), strict=True
    ):
        labels = torch.tensor([[-100] * start + tokens[start:]])
        assert score == pytest.approx(
            -model(torch.tensor([tokens]), labels=labels).loss.item(), abs=1e-5
        )


def test_the_pipeline_pairs_the_published_rows_and_keeps_each_opening_in_one_split(tmp_path):
    for name, opening in (
        ("train", "I saw this film"),
        ("dev", "I saw this film"),
        ("test", "It is a film"),
    ):
        Path(tmp_path, f"{name}_paired.tsv").write_text(
            "Sentiment\tText\tbatch_id\n"
            f'Negative\t"{opening} ""bad"""\t4\nPositive\t{opening} good\t4\n'
        )
    pipeline.write_data(tmp_path, tmp_path / "out")
    assert rows_of(tmp_path / "out/pairs/test.jsonl") == [
        {"chosen": "It is a film good", "rejected": 'It is a film "bad"'}
    ]
    counts = [len(rows_of(tmp_path / f"out/openings/{split}.jsonl")) for split in pipeline.SPLITS]
    assert counts == [1, 0, 1]
