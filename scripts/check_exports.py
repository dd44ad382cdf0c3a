"""Check that another release of transformers loads our exports, and gives our logits.

    python -m venv /tmp/old && /tmp/old/bin/pip install torch 'transformers==4.57.*'
    python -m scripts.check_exports /tmp/old/bin/python

It takes one SFT step on SmolLM2-135M-Instruct, and one on a tiny Llama with a rope_theta of 1e6.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file

import rlhf
from rlhf import export
from rlhf.models.loading.trained import open_model
from tests.helpers import byte_models

TOLERANCE = 1e-4
CHAT = [
    {"role": "user", "content": "A box holds 12 pens. How many pens are there in 305 boxes?"},
    {"role": "assistant", "content": "There are 12 * 305 = 3660 pens."},
]
READER = """
import json, sys, transformers
from safetensors.torch import save_file

folder, chat, output = sys.argv[1:]
tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
tokens = tokenizer.apply_chat_template(json.loads(chat), return_dict=True, return_tensors="pt")
model = transformers.AutoModelForCausalLM.from_pretrained(folder)
save_file({"tokens": tokens.input_ids, "logits": model(tokens.input_ids).logits.detach()}, output)
print("transformers", transformers.__version__, end=", ")
"""


def check(python: str, base: str, folder: Path) -> bool:
    """Train, export, and compare the other release's reading of `final/` and of the export."""
    recipe = {
        "stage": "sft",
        "hardware": "cpu",
        "model": {"name": base},
        "run": {"steps": 1, "dir": str(folder / "run")},
        "supervised": {"batch_size": 1},
        "optim": {"lr": 1e-5},
        "eval": {"every": 0},
        "wandb": {"mode": "disabled"},
    }
    result = rlhf.fit(recipe, dataset=[{"messages": CHAT}])
    if export.main([str(result.path), str(folder / "export")]):
        return False
    # Ours come from the checkpoint, laid over the base, and so from no file of an export.
    trained = open_model(str(max(result.path.glob("checkpoints/step-*"))), "the checkpoint")
    tokens = trained.tokenizer().apply_chat_template(CHAT, return_tensors="pt")["input_ids"]
    with torch.no_grad():
        ours = trained.load(trained.policy_class, "model").model(tokens).logits

    passed = True
    for written in (result.path / "final", folder / "export"):
        output = folder / "read.safetensors"
        subprocess.run([python, "-c", READER, written, json.dumps(CHAT), output], check=True)
        theirs = load_file(output)
        is_same_text = theirs["tokens"].equal(tokens)
        gap = (theirs["logits"] - ours).abs().max().item() if is_same_text else torch.inf
        print(
            f"{folder.name}/{written.name}: same tokens {is_same_text}, gap {gap:.1e}", flush=True
        )
        passed &= gap <= TOLERANCE
    return passed


def main() -> int:
    (python,) = sys.argv[1:]
    with tempfile.TemporaryDirectory() as scratch:
        rope = {"rope_type": "default", "rope_theta": 1e6}
        tokenizer = byte_models.byte_tokenizer(special=["<turn>"])
        llama = byte_models.save_byte_model(Path(scratch, "base"), tokenizer, rope_parameters=rope)
        bases = {"llama": llama, "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct"}
        passed = [check(python, base, Path(scratch, name)) for name, base in bases.items()]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
