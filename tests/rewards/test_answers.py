"""A built-in reward pays a right final answer and nothing else, or refuses the row at the start."""

import pytest

from rlhf.data.thoughts import ReplyReader
from rlhf.errors import UserError
from rlhf.inference.sampling import Response
from rlhf.rewards import builtin, gsm8k
from rlhf.rewards.loading import fingerprint
from rlhf.rollout.episodes import single_turn_episode
from tests.helpers.byte_models import byte_tokenizer
from tests.helpers.rewards import reward_of, scores

BRIEF = "rlhf.rewards.gsm8k:brief_answer_reward"
CHECKS = ["builtin:math", "builtin:gsm8k", "builtin:exact_match", BRIEF]


@pytest.fixture(scope="module")
def say():
    """Return the episode in which the policy writes a text. `<end>` ends it, or else the limit."""
    tokenizer = byte_tokenizer()
    reader = ReplyReader(tokenizer, None)

    def episode(text, prompt="?"):
        response = Response(tokenizer.encode(prompt), 0)
        response.tokens = tokenizer.encode(text)
        response.ending = "eos" if text.endswith("<end>") else "length"
        return single_turn_episode(response, reader)

    return episode


@pytest.mark.parametrize(
    ("reward", "prompt", "text", "score"),
    [
        ("builtin:math", "?", r"<think>Perhaps \boxed{4}, but let me try again and<end>", 0),
        ("builtin:math", "?", r"<think>It is \boxed{4}.</think>The result is 5.<end>", 0),
        ("builtin:math", "?", r"<think>I get \boxed{5}, no.</think>So \boxed{4}<end>", 1),
        ("builtin:math", "<think>\n", r"Perhaps \boxed{4}, but", 0),
        ("builtin:math", "<think>\n", r"Perhaps \boxed{5}.</think>It is 4.<end>", 1),
        ("builtin:gsm8k", "?", "<think>#### 4\n</think>It is 5.<end>", 0),
        ("builtin:gsm8k", "<think>", "#### 4\nBut", 0),
        ("builtin:gsm8k", "<think>", "#### 5\n</think>#### 4<end>", 1),
        ("builtin:exact_match", "?", "<think>Two and two.</think>4<end>", 1),
        ("builtin:exact_match", "<think>", "Two and two.</think>\n4<end>", 1),
        ("builtin:exact_match", "<think>", "4<end>", 0),
        (BRIEF, "?", "<think>4</think>I cannot tell.<end>", 0.1),
    ],
)
def test_only_the_final_answer_is_scored(say, reward, prompt, text, score):
    assert scores(reward, [{"answer": "4"}], [say(text, prompt)]) == [score]


@pytest.mark.parametrize(
    ("reward", "text", "score"),
    [
        ("builtin:math", "Try n = 4. That is too large, so next we try smaller values and", 0),
        ("builtin:math", r"So \boxed{4}. No, it is \boxed{4", 0),
        ("builtin:math", r"So \boxed{4}. I hope that this", 1),
        ("builtin:gsm8k", "#### 4", 0),
        ("builtin:gsm8k", "#### 4,", 0),
        ("builtin:gsm8k", "#### 4\n\nQuestion: Tom has 3", 1),
        ("builtin:exact_match", "4", 1),
    ],
)
def test_a_reply_that_is_cut_off_before_it_has_answered_earns_nothing(say, reward, text, score):
    assert scores(reward, [{"answer": "4"}], [say(text)]) == [score]


def test_a_whole_reply_counts_although_its_conversation_met_a_limit(say):
    episode = say("#### 4")
    episode.transcript.has_answered = True
    assert scores("builtin:gsm8k", [{"answer": "4"}], [episode]) == [1]


def test_a_users_own_call_of_a_check_does_not_read_the_thought():
    assert not gsm8k.is_correct("<think>#### 4\n</think>It is 5.", 4)
    assert gsm8k.reward(["<think>#### 4\n"], [4], lambda *_: None) == [0]


@pytest.mark.parametrize(
    ("reward", "answer", "right", "wrong"),
    [
        ("builtin:gsm8k", "2.5e-05", "#### 0.000025", "#### 5"),
        ("builtin:gsm8k", ["3", 4.0], "#### 3", "#### 34"),
        ("builtin:gsm8k", r"2 + 2 = \boxed{4}, in 1 step", "#### 4", "#### 1"),
        ("builtin:gsm8k", "2 and 2. The answer is: $4.", "#### 4", "#### 2"),
        ("builtin:gsm8k", "1 000 dollars", "#### 1e3", "#### 0"),
        ("builtin:exact_match", [4.0], "4", "40"),
        ("builtin:exact_match", True, "true", "1"),
        ("builtin:exact_match", "2 + 2 = 4\n#### 4", "4", "2"),
        ("builtin:exact_match", {"text": ["Paris"], "answer_start": [7]}, "Paris", "7"),
        ("builtin:exact_match", ["cafe\u0301", None, ""], "caf\u00e9", ""),
    ],
)
def test_the_truth_is_read_however_it_is_spelt(say, reward, answer, right, wrong):
    episodes = [say(right + "<end>"), say(wrong + "<end>")]
    assert scores(reward, [{"answer": answer}] * 2, episodes) == [1, 0]


@pytest.mark.parametrize(
    ("reward", "answer"),
    [
        *[(reward, answer) for reward in CHECKS for answer in (None, " ", [], {"id": 4})],
        ("builtin:gsm8k", "four"),
        ("builtin:gsm8k", r"2\sqrt{3}"),
        ("builtin:gsm8k", r"2\pi"),
        ("builtin:gsm8k", "3:45"),
        ("builtin:gsm8k", "7-"),
        ("builtin:math", "7-"),
        ("builtin:math", r"\frac{1"),
        ("builtin:math", "He has $3$ apples, so after he eats one of them there are $2$ of the 3."),
    ],
)
def test_a_row_that_cannot_be_judged_is_refused_at_the_start(reward, answer):
    with pytest.raises(UserError, match=r"cannot judge 1 of 2 rows.\n.* with the prompt 'row 1'"):
        reward_of(reward, [{"answer": "4"}, {"answer": answer}])


def test_such_a_row_gets_no_score_if_the_user_asks_for_that(say, caplog):
    rows = [{"answer": "four"}, {"answer": "4"}]
    episodes = [say("#### 4<end>") for _ in rows]
    assert scores("builtin:gsm8k", rows, episodes, on_failure="skip") == [None, 1]
    assert "cannot judge 1 of 2 rows" in caplog.text
    with pytest.raises(UserError, match="can judge no row"):
        reward_of("builtin:gsm8k", rows[:1], on_failure="skip")


def test_in_a_sum_a_row_without_an_answer_is_left_to_the_other_terms(say):
    terms = {
        "right": {"function": "builtin:gsm8k"},
        "form": {"function": "builtin:regex", "kwargs": {"pattern": "#"}},
    }
    episodes = [say("#### 4<end>") for _ in range(2)]
    assert scores(None, [{"answer": None}, {"answer": "4"}], episodes, terms=terms) == [1, 2]


@pytest.mark.parametrize(
    ("reward", "kwargs", "message"),
    [
        ("builtin:regex", {"pattern": "("}, "not a regular expression"),
        ("builtin:length", {"target": "many"}, "cannot use its kwargs"),
        ("builtin:gsm8k", {"format_credit": "some"}, "cannot use its kwargs"),
    ],
)
def test_an_unusable_argument_is_refused_at_the_start(reward, kwargs, message):
    with pytest.raises(UserError, match=message):
        reward_of(reward, [{"answer": "4"}], kwargs=kwargs)


def test_stored_vstar_scores_are_found_only_for_the_rewards_that_score_as_they_did():
    stored = ("825786f8f701d073", "ed42920289e92a35")
    assert fingerprint("builtin:length", builtin.length) == stored[0]
    assert fingerprint("builtin:regex", builtin.regex) == stored[0]
    assert all(fingerprint("builtin:any", check) not in stored for check in builtin.ANSWER_CHECKS)
