"""Whatever is done to a run folder, in whatever order, nothing is lost and the advice works.

That covers logged rows, finished and best models, and the files that the user keeps among them.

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

from rlhf import evaluate, export, report, train
from rlhf.checkpoint.formats import checkpoint_path, read_checkpoint, saved_steps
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
    {"kl.coef": 0.3},
]
# The user's files, some of them with names much like ours.
USERS_NAMES = [
    "notes.txt",
    ".final.partial",
    ".final.previous",
    "tensors-old.safetensors",
    "step-1",
]
WRITERS = ["report", "export", "evaluate"]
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
        self.users_files = set()
        self.best_checkpoints = set()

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
        paths = [path for path in paths if (path / "state.json").exists()]
        return sorted(paths, key=lambda path: (read_checkpoint(path).step, path.stat().st_mtime_ns))

    def arguments(self, command):
        return [*self.toy, *(f"{key}={value}" for key, value in command.items())]

    def stored_files(self):
        """Return each file's inode, size and time, which any write changes."""
        # Opening a folder locks it, and clears away the writes that a kill interrupted.
        files = [
            path for path in self.root.rglob("*") if not re.search(r"\.rlhf\.|\.lock", str(path))
        ]
        stats = {file: file.stat() for file in files if file.is_file()}
        return {file: (s.st_ino, s.st_size, s.st_mtime_ns) for file, s in stats.items()}

    def add_users_files(self):
        """Put a file of the user's in every folder of the run, and beside it."""
        folders = [self.root, self.folder, *self.folder.glob("checkpoints/step-*")]
        folders += [path for path in self.folder.rglob("*") if ".rlhf." not in str(path)]
        for folder in sorted({folder for folder in folders if folder.is_dir()}):
            file = folder / pick(USERS_NAMES, len(self.users_files))
            if not file.exists():
                self.users_files.add(text := f"The user's file {len(self.users_files)}")
                file.write_text(text)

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
            self.add_users_files()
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
        if match := re.search(r"ended at step (\d+).*raise run.steps", message, re.DOTALL):
            offers.append({"run.steps": int(match[1]) + 1})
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

        if last_step in saved_steps(self.folder):
            state = read_checkpoint(checkpoint_path(self.folder, last_step)).state["run"]
            if state["best_step"] not in (None, 0, last_step):
                best = read_checkpoint(checkpoint_path(self.folder, state["best_step"]))
                self.best_checkpoints.add(best.fingerprint)

        final = digest(self.folder / "final/model.safetensors")
        if not self.may_lack_early_logs:
            # Equal weights come from equal steps, unless the logs are those of another attempt.
            assert self.export_lineages.get(final, lineage(self.folder)) == lineage(self.folder)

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
        # Hypothesis leaves rules out at random, and a few sequences must reach every command.
        self.write_an_output(pick(WRITERS, self.tally["sequences"]), self.tally["sequences"])

    @rule(choice=choices)
    def repeat(self, choice):
        self.train(self.command, choice)
        if self.command["run.steps"] in saved_steps(self.folder):
            self.tally["repeats of a finished command"] += 1
            before = self.stored_files()
            assert train.main(self.arguments(self.command)) == 0
            assert self.stored_files() == before

    @precondition(lambda self: (self.folder / "final").exists())
    @rule(name=st.sampled_from(WRITERS), choice=choices)
    def write_an_output(self, name, choice):
        def run(name, output):
            self.tally[f"{name} commands"] += 1
            if name == "export":
                return export.main([str(self.folder), str(output)])
            if name == "report":
                return report.main([str(self.folder), "--output", str(output)])
            return evaluate.main([f"run.dir={self.folder}", "--output", str(output)])

        before = self.stored_files()
        link = self.new_path()
        link.symlink_to(self.folder)
        files = sorted(file for file in before if not file.name.startswith(("report", "folder-")))
        taken = [self.root, self.folder, self.folder / "final", link, pick(files, choice)]
        for number, command in enumerate(WRITERS):
            assert run(command, pick(taken, choice + number)) == 2
        assert run(name, pick(files, choice) / "below") == 2
        link.unlink()
        assert self.stored_files() == before

        output = self.new_path()
        if name == "export" and choice % 2:
            output.mkdir()
        assert run(name, output) == 0
        assert any(output.iterdir()) if name == "export" else output.stat().st_size
        assert before.items() <= self.stored_files().items()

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
        for weights in self.root.rglob("final/model.safetensors"):
            exports.add(digest(weights))
            self.export_lineages.setdefault(digest(weights), lineage(weights.parent.parent))
        lost = [steps for final, steps in self.export_lineages.items() if final not in exports]
        assert not lost, f"The finished models of the steps {lost} have disappeared."

        whole = [file for file in self.stored_files() if file.name == "state.json"]
        assert self.best_checkpoints <= {read_checkpoint(file.parent).fingerprint for file in whole}

        files = [file for name in USERS_NAMES for file in self.root.rglob(name) if file.is_file()]
        assert self.users_files <= {file.read_text() for file in files}


@pytest.mark.slow
def test_no_sequence_of_commands_loses_a_log_a_model_or_a_users_file(toy, tmp_path, capsys):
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
    assert all(tally[f"{name} commands"] for name in WRITERS)
    del tally["paths"]
    print(dict(tally))
