"""Whatever is done to a run folder, in whatever order, nothing is lost and the advice works.

RLHF_FOLDER_EXAMPLES sets the number of sequences, and RLHF_FOLDER_SEED chooses other ones.
"""

import hashlib
import json
import os
import re
import shutil
import signal
import tempfile
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, note, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from rlhf import train
from rlhf.checkpoint.formats import read_checkpoint, saved_steps
from tests.helpers import launching, tiny
from tests.helpers.running import Run

FIRST_COMMAND = {
    "rollout.prompts": 3,
    "rollout.max_new_tokens": 4,
    "run.steps": 3,
    "run.seed": 0,
    "run.resume": "auto",
    "eval.every": 2,
    "checkpoint.every": 1,
    "checkpoint.keep": 3,
}
KEY_CHANGES = [
    ("optim.lr", 3e-3),
    ("optim.lr", 1e-2),
    ("checkpoint.every", 0),
    ("checkpoint.every", 1),
    ("checkpoint.every", 3),
    ("checkpoint.keep", 1),
    ("reward.function", f"{__name__}:opposite"),
]
MISTAKES = [
    {"run.resume": "never"},
    {"run.seed": 1},
    {"run.seed": 2, "run.steps": 1},
    {"run.steps": 1},
]
choices = st.integers(0, 59)  # It is taken modulo the number of things to choose from.


def opposite(completion_ids):
    return [1 - score for score in tiny.varied(completion_ids)]


def pick(items, choice):
    return items[choice % len(items)]


def digest(file):
    return hashlib.sha256(file.read_bytes()).hexdigest()


def whole_lines(log):
    return {line for line in log.read_bytes().splitlines(keepends=True) if line.endswith(b"\n")}


def lineage(folder):
    """Identify the training steps in a folder's logs, by what they did rather than when."""
    rows = [row for row in Run(folder).metrics if row["step"] > 0]
    return tuple((row["step"], row["policy/lr"], row["reward/mean"]) for row in rows)


class RunFolderMachine(RuleBasedStateMachine):
    """A user who works on one run, and on its branches, through the real command."""

    def __init__(self, toy, parent, capsys, tally):
        super().__init__()
        self.toy = toy
        self.capsys = capsys
        self.tally = tally
        self.root = Path(tempfile.mkdtemp(dir=parent))
        self.command = FIRST_COMMAND | {"run.dir": self.new_path()}
        self.logged_lines = set()
        self.export_lineages = {}
        self.may_lack_early_logs = False

    def teardown(self):
        shutil.rmtree(self.root)

    @property
    def folder(self):
        return self.command["run.dir"]

    def new_path(self):
        self.tally["paths"] += 1
        return self.root / f"folder-{self.tally['paths']}"

    def checkpoints(self):
        """List those of the folder, those that it has set aside, and the user's copies."""
        patterns = ("checkpoints/step-*", "set-aside/[0-9]*/step-*")
        in_folder = [path for pattern in patterns for path in self.folder.glob(pattern)]
        paths = [*in_folder, *self.root.glob("folder-*/copy")]
        return sorted(paths, key=lambda path: (read_checkpoint(path).step, path.stat().st_mtime_ns))

    def arguments(self, command):
        return [*self.toy, *(f"{key}={value}" for key, value in command.items())]

    def stored_files(self):
        files = [path for path in self.root.rglob("*") if path.is_file()]
        # Opening a folder locks it, and clears away the writes that a kill interrupted.
        visible = [file for file in files if "/." not in str(file.relative_to(self.root))]
        return {file: digest(file) for file in visible}

    def train(self, command, choice, refusals=()):
        """Run a command. If it is refused, follow one piece of the advice, until one succeeds."""
        before = self.stored_files()
        self.capsys.readouterr()
        status = train.main(self.arguments(command))
        output = "".join(self.capsys.readouterr())
        note(f"{command}\n{output}")
        self.tally["commands"] += 1
        if status == 0:
            self.command = command
            self.check_finished(output)
            return output

        assert status == 2
        assert before.items() <= self.stored_files().items()
        message = output.rpartition("rlhf: ")[2]
        assert message not in refusals, "Following the advice did not help."
        assert len(refusals) < 4
        self.tally["advice followed"] += 1
        advice = pick(self.read_advice(message), choice)
        return self.train(command | advice, choice, (*refusals, message))

    def read_advice(self, message):
        """Return the changes to the command that a refusal offers."""
        offers = []
        if "a new run.dir and leave run.resume at auto" in message:
            offers.append({"run.dir": self.new_path(), "run.resume": "auto"})
        elif "a new run.dir" in message:
            offers.append({"run.dir": self.new_path()})
        if "set run.resume=auto" in message:
            offers.append({"run.resume": "auto"})
        if match := re.search(r"Set run.steps=(\d+) or more", message):
            offers.append({"run.steps": int(match[1])})
        if "Undo the change" in message:
            offers.append(dict(re.findall(r"(\S+) was (\S+), now", message)))
        if match := re.search(r"The newest one there is (\S+)\.", message):
            offers.append({"run.resume": match[1]})
        assert offers, f"There is no advice in: {message}"
        return offers

    def check_finished(self, output):
        steps = [step for step, _, _ in lineage(self.folder)]
        last_step = self.command["run.steps"]
        self.may_lack_early_logs |= "were not found" in output
        first_step = last_step + 1 - len(steps) if self.may_lack_early_logs else 1
        assert steps == list(range(first_step, last_step + 1))
        assert all(step <= last_step for step in saved_steps(self.folder))

        export = digest(self.folder / "final/model.safetensors")
        if not self.may_lack_early_logs:
            # Equal weights come from equal steps, unless the logs are those of another attempt.
            assert self.export_lineages.get(export, lineage(self.folder)) == lineage(self.folder)

    def train_until_signal(self, command, number, change, choice, repeats):
        self.tally[f"{signal.Signals(number).name} runs"] += 1
        arguments = ["-m", "tests.checkpoint.dying", number.value, change, self.root]
        with launching.started([*arguments, *self.arguments(command)], forked=True) as process:
            output = process.stdout.read()
            status = process.wait()
        note(f"{command}\n{output}\nstatus {status}")
        assert "Traceback" not in output
        if status in (0, 2):
            self.train(command, choice)
            return
        assert status in (-number, 128 + number)
        self.tally["stopped by the signal"] += 1
        self.may_lack_early_logs |= "were not found" in output
        self.command = command
        self.nothing_has_disappeared()
        if not repeats:
            return
        saved = re.findall(r"Saved \S+step-(\d+)", output)
        repeated = self.train(command, choice)
        if saved and command["run.resume"] != "never":
            assert int(re.search(r"Resuming after step (\d+)", repeated)[1]) >= int(saved[-1])

    @initialize()
    def start(self):
        self.train(self.command, 0)

    @rule(choice=choices)
    def repeat(self, choice):
        self.train(self.command, choice)

    @rule(steps=st.integers(1, 3), drops_resume=st.booleans(), choice=choices)
    def extend(self, steps, drops_resume, choice):
        command = self.command | {"run.steps": self.command["run.steps"] + steps}
        if drops_resume:
            command["run.resume"] = "auto"
        self.train(command, choice)

    @rule(change=st.sampled_from(KEY_CHANGES), choice=choices)
    def change_a_key(self, change, choice):
        key, value = change
        self.train(self.command | {"run.steps": self.command["run.steps"] + 1, key: value}, choice)

    @rule(mistake=st.sampled_from(MISTAKES), choice=choices)
    def make_a_mistake(self, mistake, choice):
        self.train(self.command | mistake, choice)

    @rule(
        number=st.sampled_from([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM]),
        change=st.sampled_from(range(2, 45)),
        rolls_back=st.booleans(),
        repeats=st.booleans(),
        choice=choices,
    )
    def kill(self, number, change, rolls_back, repeats, choice):
        command = self.command | {"run.steps": self.command["run.steps"] + 2}
        if rolls_back and self.checkpoints():
            command["run.resume"] = pick(self.checkpoints(), choice)
        self.train_until_signal(command, number, change, choice, repeats)

    @precondition(lambda self: self.checkpoints())
    @rule(choice=choices, lr=st.sampled_from([1e-3, 2e-3]))
    def roll_back(self, choice, lr):
        checkpoint = pick(self.checkpoints(), choice)
        self.train(self.command | {"run.resume": checkpoint, "optim.lr": lr}, choice)

    @precondition(lambda self: self.checkpoints())
    @rule(choice=choices)
    def branch(self, choice):
        checkpoint = pick(self.checkpoints(), choice)
        self.train(self.command | {"run.resume": checkpoint, "run.dir": self.new_path()}, choice)

    @precondition(lambda self: saved_steps(self.folder))
    @rule(what=st.sampled_from(["folder", "checkpoints", "copy"]), choice=choices)
    def move(self, what, choice):
        self.tally["moves"] += 1
        checkpoints = self.folder / "checkpoints"
        if what == "folder":
            moved = self.folder.rename(self.new_path())
            self.command = self.command | {"run.dir": moved, "run.resume": "auto"}
        elif what == "copy":
            shutil.copytree(pick(self.checkpoints(), choice), self.new_path() / "copy")
        elif not checkpoints.is_symlink():
            checkpoints.symlink_to(checkpoints.rename(self.new_path()))

    @invariant()
    def nothing_has_disappeared(self):
        lines = set()
        for log in self.root.rglob("*.jsonl"):
            lines |= whole_lines(log) if ".partial" not in str(log) else set()
        lost = [json.loads(line)["step"] for line in self.logged_lines - lines]
        assert not lost, f"Rows of the steps {lost} have disappeared."
        self.logged_lines = lines

        exports = set()
        for weights in self.root.rglob("model.safetensors"):
            if ".partial" not in str(weights):
                exports.add(digest(weights))
                self.export_lineages.setdefault(digest(weights), lineage(weights.parent.parent))
        for export, steps in self.export_lineages.items():
            heirs = [other for other in exports if set(steps) <= set(self.export_lineages[other])]
            assert export in exports or heirs, f"The export of the steps {steps} has disappeared."


@pytest.mark.slow
def test_no_sequence_of_commands_loses_a_logged_step_or_an_export(toy, tmp_path, capsys):
    tally = Counter()

    @seed(int(os.environ.get("RLHF_FOLDER_SEED", 0)))
    def new_machine():
        tally["sequences"] += 1
        return RunFolderMachine(toy, tmp_path, capsys, tally)

    options = settings(
        max_examples=int(os.environ.get("RLHF_FOLDER_EXAMPLES", 3)),
        stateful_step_count=12,
        database=None,
        deadline=None,
        phases=[Phase.generate],  # Shrinking would repeat hundreds of runs.
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(new_machine, settings=options)
    del tally["paths"]
    print(dict(tally))
