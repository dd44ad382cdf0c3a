"""Find the keys that are set but have no effect on the kind of run that is asked for."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import yaml

from rlhf.config.entries import judge_entries, reward_entries
from rlhf.config.keys import OPTIONS, flatten, is_within
from rlhf.config.recipes import algorithm_files
from rlhf.config.schema import Config, SandboxConfig, TeacherConfig
from rlhf.config.schema.reward import CODE_REWARD, PYTHON_TOOL

_IN_PLACE_OF = {"supervised.epochs": "run.epochs", "update.epochs": "run.epochs"}


def ignored_key_warnings(config: Config) -> Iterator[str]:
    """Yield a sentence for each key that differs from its default, and that the run never reads."""
    kinds = _kinds_of_run(config)
    defaults = flatten(asdict(Config())) | _set_by_algorithm(config.algorithm.name)
    defaults["algorithm.advantage.lam"] = 0.95  # as the stored configs of every stage may hold it
    for key, value in flatten(asdict(config)).items():
        option = next((OPTIONS[name] for name in OPTIONS if is_within(key, name)), None)
        if option is None or kinds & set(option.metadata["read_by"]) or value == defaults.get(key):
            continue
        warning = f"{key} has no effect with stage={config.stage}"
        if config.model.kind == "choice":
            warning += " and model.kind=choice"
        if key in _IN_PLACE_OF and "choice" not in kinds:
            warning += f". For passes over the data, set {_IN_PLACE_OF[key]}"
        yield warning + "."
    if config.stage != "rl" and config.run.epochs and config.supervised.epochs:
        yield "supervised.epochs has no effect beside run.epochs."
    if config.algorithm.correction_floor and not config.algorithm.mask_level:
        yield "algorithm.correction_floor has no effect unless algorithm.correction is a mask."
    if config.agent.function and (config.data.system_prompt or config.data.template):
        yield "data.system_prompt and data.template have no effect on the calls of an agent."
    if kinds == {"rl"}:
        yield from _teacher_warnings(config)
    optim = config.optim
    if optim.final_lr and optim.schedule == "constant":
        yield "optim.final_lr has no effect with optim.schedule=constant."
    if optim.warmup_steps and optim.warmup_ratio is not None:
        yield "optim.warmup_steps has no effect beside optim.warmup_ratio."
    if config.eval.temperature == 0 and (config.eval.top_p < 1 or config.eval.top_k):
        yield "eval.top_p and eval.top_k have no effect with eval.temperature=0, which is greedy."
    if config.eval.patience and not (config.eval.every and config.checkpoint.best):
        yield "eval.patience has no effect without eval.every and checkpoint.best."
    if config.eval.rewards and not config.eval.every:
        yield "eval.rewards has no effect on training with eval.every=0."
    yield from _sandbox_warnings(config)


def _sandbox_warnings(config: Config) -> Iterator[str]:
    sandbox = config.sandbox
    entries = [*reward_entries(config.reward).values(), *judge_entries(config.eval).values()]
    functions = [source.function for source, _ in entries]
    runs_programs = CODE_REWARD in functions or PYTHON_TOOL in config.env.tools
    for name, value in asdict(sandbox).items():
        if value == getattr(SandboxConfig, name):
            continue
        if not runs_programs:
            yield f"sandbox.{name} has no effect without {CODE_REWARD} or {PYTHON_TOOL}."
        elif name == "processes" and (sandbox.url or sandbox.unconfined):
            yield "sandbox.processes has no effect beside sandbox.url or sandbox.unconfined."


def _teacher_warnings(config: Config) -> Iterator[str]:
    teacher = config.teacher
    default = TeacherConfig()
    if not teacher.name and teacher != default:
        yield "The keys under teacher have no effect without teacher.name."
    if teacher.form == "sampled" and teacher.beta != default.beta:
        yield "teacher.beta has no effect with teacher.form=sampled."
    if teacher.key_variable and not teacher.url:
        yield "teacher.key_variable has no effect without teacher.url."
    if config.reward.is_set and not config.algorithm.uses_reward:
        yield (
            f"With algorithm={config.algorithm.name} the reward is only logged. To learn from it "
            "too, give teacher.name to another algorithm, such as grpo."
        )


def _kinds_of_run(config: Config) -> set[str]:
    if config.model.kind == "choice" and config.stage == "rl":
        return {"choice"}
    samples = config.scores_responses or config.model.kind == "choice"
    if config.stage != "rl" and samples:
        return {config.stage, "sampling"}
    return {config.stage}


def _set_by_algorithm(name: str) -> dict[str, Any]:
    """Every config has an algorithm's keys, even if its stage has no algorithm."""
    file = algorithm_files().get(name)
    return flatten(yaml.safe_load(file.read_bytes())) if file else {}
