"""Plan the runs of the memory table in docs/scaling.md, and write it. It takes a few minutes."""

import re
import tempfile
from pathlib import Path

from rlhf.config.keys import with_changes
from rlhf.config.loader import load_config
from rlhf.distributed.launch import apply_launcher
from rlhf.planning.planner import Plan, plan_for_hardware
from scripts.model_shapes import save_shape

PAGE = Path(__file__).parents[1] / "docs" / "scaling.md"
# Each is a recipe, further arguments, the number of GPUs and the GB of each.
RUNS = [
    ("gsm8k_ppo", "", 1, 24),
    ("gsm8k_ppo", "model.lora.rank=16 critic.kind=shared", 1, 8),
    ("math_grpo_7b", "", 8, 80),
    ("math_grpo_70b", "", 64, 80),
]
_HEADER = (
    "| Run | GPUs | Tokens a microbatch | In flight | Sampling | Update | Received in a step "
    "| Checkpoint | Verdict |\n|---|---|---|---|---|---|---|---|---|\n"
)


def plan_recipe(recipe: str, arguments: str, num_ranks: int, memory_gb: float) -> Plan:
    """Plan a recipe from its model's published shape."""
    hardware = ["run.dry=true", f"plan.ranks={num_ranks}", f"plan.memory_gb={memory_gb}"]
    config = apply_launcher(load_config([f"+recipe={recipe}", *arguments.split(), *hardware]))
    with tempfile.TemporaryDirectory() as parent:
        folder = save_shape(config.model.name, Path(parent))
        return plan_for_hardware(with_changes(config, {"model.name": str(folder)}))


def table_row(label: str, plan: Plan) -> str:
    footprint = plan.footprint
    peaks = {name: f"{sum(parts.values()) / 1e9:.1f}" for name, parts in footprint.phases.items()}
    recomputed = ", recomputed" if footprint.recomputes else ""
    cells = [
        f"`{label}`",
        f"{plan.workload.num_ranks} × {plan.capacity / 1e9:.0f}",  # noqa: RUF001
        f"{footprint.microbatch_tokens:,}{recomputed}",
        str(footprint.rows_in_flight or "on servers"),
        peaks.get("sample", ""),
        peaks["update"],
        f"{sum(footprint.exchanged.values()) / 1e9:,.0f}",
        f"{footprint.checkpoint / 1e9:.1f}",
        "fits" if plan.fits else "does not fit",
    ]
    return f"| {' | '.join(cells)} |\n"


def main() -> None:
    table = _HEADER
    for recipe, arguments, num_ranks, memory_gb in RUNS:
        plan = plan_recipe(recipe, arguments, num_ranks, memory_gb)
        table += table_row(f"{recipe} {arguments}".strip(), plan)
    old_table = re.compile(r"^\| Run \| GPUs \|.*\n(\|.*\n)*", re.MULTILINE)
    PAGE.write_text(old_table.sub(lambda _: table, PAGE.read_text()))


if __name__ == "__main__":
    main()
