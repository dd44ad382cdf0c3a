"""Save a ready W&B dashboard for a project."""

import argparse
import sys
from collections.abc import Sequence
from typing import Any

from rlhf import cli
from rlhf.config.schema import WandbConfig
from rlhf.errors import RunError, UserError, first_line
from rlhf.tracking.console import printable
from rlhf.tracking.wandb_log import is_logged_in, project_name
from rlhf.utils.plugins import require_package

# Each inner list is one panel.
SECTIONS = {
    "Reward": [
        ["reward/mean", "eval/reward"],
        ["eval/accuracy"],
        ["reward/std"],
        ["reward/equal_fraction"],
    ],
    "KL": [["kl/ref"], ["kl/coef"], ["policy/approx_kl"], ["teacher/kl", "eval/teacher_kl"]],
    "Policy": [
        ["policy/entropy"],
        ["policy/loss"],
        ["policy/clip_fraction"],
        ["policy/grad_norm"],
        ["policy/logprob_gap"],
    ],
    "Critic": [["critic/explained_variance"], ["critic/loss"]],
    "Lengths": [["response/length", "eval/length"], ["response/finished"], ["response/repetition"]],
    "Speed": [
        ["perf/step_seconds", "perf/sample_seconds", "perf/reward_seconds", "perf/update_seconds"],
        ["perf/response_tokens"],
        ["perf/peak_memory_gb"],
    ],
}


def workspace(entity: str, project: str) -> Any:
    """Return the dashboard's definition, without contacting W&B."""
    require_package("wandb-workspaces", "The dashboard")
    from wandb_workspaces import workspaces
    from wandb_workspaces.reports.v2 import LinePlot

    sections = [
        workspaces.Section(
            name=name, panels=[LinePlot(x="step", y=[*metrics]) for metrics in panels], is_open=True
        )
        for name, panels in SECTIONS.items()
    ]
    return workspaces.Workspace(entity=entity, project=project, name="rlhf", sections=sections)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    parser = argparse.ArgumentParser("rlhf dashboard", description=__doc__)
    parser.add_argument("entity", help="the W&B team or user")
    parser.add_argument("project", nargs="?", help="default: the one that runs are logged to")
    options = parser.parse_args(arguments)

    def save() -> None:
        if not is_logged_in():
            raise UserError("You are not logged in to W&B. Run `wandb login` first.")
        view = workspace(options.entity, options.project or project_name(WandbConfig()))
        try:
            print(printable(view.save().url))
        except Exception as error:  # the client's errors have no common base
            raise RunError(
                f"W&B did not save it: {first_line(error)}. The project must exist already."
            ) from error

    return cli.as_exit_status(save)


if __name__ == "__main__":
    sys.exit(main())
