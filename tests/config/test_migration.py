"""A key of TRL or verl is answered with ours, from the table that the manual shows."""

import pytest

from rlhf import train
from rlhf.config.keys import OPTIONS, check_key
from rlhf.config.loader import load_config
from rlhf.config.migration import EQUIVALENTS
from rlhf.errors import UserError
from scripts import write_configuration


@pytest.mark.parametrize(
    ("override", "answer"),
    [
        ("num_generations=4", "It is TRL's. Here, set rollout.samples."),
        ("actor_rollout_ref.rollout.n=4", "It is verl's. Here, set rollout.samples."),
        ("+rollout.n=4", "set rollout.samples."),
        ("beta=0.1", "set kl.coef and kl.placement=loss. DPO's beta is supervised.beta."),
        ("reward.custom_reward_function.path=r.py", "set reward.function."),
        ("lora_dropout=0.1", "no such option here. Dropout is always off."),
        ("actor_rollout_ref.ref.strategy=fsdp", "has no counterpart here"),
    ],
)
def test_a_foreign_key_is_answered(override, answer):
    with pytest.raises(UserError) as refusal:
        load_config(["+recipe=quickstart", override])
    assert answer in str(refusal.value)


def test_a_flag_of_trls_command_is_answered(capsys):
    with pytest.raises(SystemExit, match="2"):
        train.main(["--learning_rate", "1e-5"])
    assert "--learning_rate: It is TRL's. Here, set optim.lr." in capsys.readouterr().err


def test_every_foreign_key_is_listed_once_and_answered_with_keys_that_exist():
    for column in ("trl", "verl"):
        names = [name for row in EQUIVALENTS for name in getattr(row, column).split()]
        assert len(names) == len(set(names))
    for row in EQUIVALENTS:
        ours = [key.partition("=")[0] for key in row.ours.split()]
        for key in set(ours) - {"algorithm"}:
            check_key(key, "in the table")
        # A foreign key that is one of ours too would be taken without a word.
        assert {*row.trl.split(), *row.verl.split()} & OPTIONS.keys() <= set(ours)


def test_the_manual_shows_the_table():
    assert write_configuration.migration_page() == write_configuration.MIGRATION_PAGE.read_text()
