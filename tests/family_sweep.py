"""Check every causal family of the installed transformers that can be made tiny.

    python -m tests.family_sweep              # all of them; rewrites the table in docs/families.md
    python -m tests.family_sweep llama jamba  # only these; changes no file

It ends with status 1 if a run crashes or disagrees with stock transformers.
"""

import contextlib
import io
import shutil
import sys
import tempfile
import traceback
import warnings
from collections import defaultdict
from pathlib import Path

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from rlhf.errors import UserError, first_line
from tests.helpers import families
from tests.helpers.family_checks import FamilyChecks
from tests.helpers.running import ROOT

CHECKS = ("grpo", "lora", "critic", "reward_model")
PAGE = ROOT / "docs/families.md"
MARKER = "<!-- python -m tests.family_sweep writes the rest of this page. -->\n"


def all_families():
    return sorted({*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *families.VARIANTS, *families.MULTIMODAL})


def check_family(family, folder):
    """Return the outcome of each check and the kind of batching, or None if it is not tiny."""
    try:
        checks = FamilyChecks(family, folder)
        checks.stock.generate(input_ids=torch.tensor([[5, 6, 7]]), max_new_tokens=2)
    except Exception:  # our sizes do not suit it, and so stock transformers cannot run it either
        return None
    outcomes = {}
    for name in CHECKS:
        try:
            with contextlib.redirect_stdout(io.StringIO()):
                getattr(checks, name)()
            outcomes[name] = "yes"
        except UserError as error:
            outcomes[name] = "refused"
            print(f"{family}, {name}: refused: {first_line(error)}")
        except Exception as error:
            outcomes[name] = "FAILS"
            frame = traceback.extract_tb(error.__traceback__)[-1]
            print(f"{family}, {name}: FAILS: {error!r:.300} at {frame.filename}:{frame.lineno}")
    if checks.adapts_experts and outcomes["lora"] == "yes":
        outcomes["lora"] = "yes, with experts"
    return (*outcomes.values(), batching(checks.capabilities))


def batching(capabilities):
    if capabilities is None:
        return ""
    if capabilities.packing:
        return "packed"
    return "padded" if capabilities.padding else "one episode a pass"


def table(results):
    """Return the page's text, with a row for each set of families that fare alike."""
    rows = defaultdict(list)
    for family, outcomes in results.items():
        if outcomes is not None:
            rows[outcomes].append(family)
    untried = [family for family, outcomes in results.items() if outcomes is None]
    lines = [
        f"With transformers {transformers.__version__}, {len(results) - len(untried)} tiny "
        "checkpoints were checked.",
        "",
        "| Families | GRPO | LoRA | Separate critic | Reward model | Batches |",
        "|---|---|---|---|---|---|",
    ]
    for outcomes, names in sorted(rows.items(), key=lambda row: -len(row[1])):
        lines.append(f"| {', '.join(names)} | {' | '.join(outcomes)} |")
    lines += ["", f"Not checked, since the script cannot make them tiny: {', '.join(untried)}."]
    return "\n".join(lines) + "\n"


def main(names):
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    results = {}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "family")
        for family in names or all_families():
            shutil.rmtree(folder, ignore_errors=True)
            results[family] = check_family(family, folder)
            print(family, results[family] or "cannot be made tiny", flush=True)
    if not names:
        manual, _ = PAGE.read_text().split(MARKER)
        PAGE.write_text(f"{manual}{MARKER}\n{table(results)}")
    return int(any("FAILS" in outcomes for outcomes in results.values() if outcomes))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
