"""Adapters made and read by stock peft, to compare ours with."""

import json
import warnings

import peft
import torch
import transformers
from safetensors.torch import load_file, save_file

from rlhf.models.loading.pretrained import Pretrained

PROBE = torch.tensor([[5, 9, 40, 77, 3, 120, 64, 8, 200, 31]])
# A run of the toy recipe on a byte tokenizer, in which every adapter moves.
GRPO = ("algorithm=grpo", "rollout.samples=3", "rollout.prompts=2", "rollout.max_new_tokens=6")
LORA = ("model.lora.rank=2", "optim.lr=1e-2")


@torch.no_grad()
def logits_of(model, tokens=PROBE):
    return model(input_ids=tokens).logits


def assert_same_logits(found, expected, tokens=PROBE):
    torch.testing.assert_close(
        logits_of(found, tokens), logits_of(expected, tokens), rtol=0, atol=1e-4
    )


def save_stock_adapter(model, folder, **settings):
    """Give a loaded model a random adapter with peft, save it, and return the adapted model."""
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        config = peft.LoraConfig(r=2, task_type="CAUSAL_LM", **settings)
        adapted = peft.get_peft_model(model, config).eval()
        for weight in adapted.parameters():
            if weight.requires_grad:
                weight.data += 0.2 * torch.randn_like(weight)
        adapted.save_pretrained(folder)
    return adapted


def load_declared(folder, **options):
    """Load a whole checkpoint into the class that it declares, which must take every weight."""
    config = transformers.AutoConfig.from_pretrained(folder)
    model, report = getattr(transformers, config.architectures[0]).from_pretrained(
        folder, attn_implementation="eager", output_loading_info=True, **options
    )
    assert not report["missing_keys"]
    assert not report["unexpected_keys"]
    return model


def load_stock_adapter(folder, **options):
    """Load an adapter as a user of peft would. Each of its tensors must have its place."""
    base = peft.PeftConfig.from_pretrained(folder).base_model_name_or_path
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")
        return peft.PeftModel.from_pretrained(
            load_declared(base, **options), folder, strict_adapter_check="error"
        )


def load(name, options=None):
    """Load a model as a run would."""
    source = Pretrained(str(name), "model.name", options=options)
    return source.load(source.policy_class, "model").model


def edit_config(folder, **changes):
    """Change a saved config. None removes a setting."""
    path = folder / "config.json"
    settings = json.loads(path.read_text()) | changes
    removed = {name for name, value in changes.items() if value is None}
    path.write_text(json.dumps({name: settings[name] for name in settings.keys() - removed}))


def edit_tensors(folder, changes):
    """Change a saved model's tensors. None removes one."""
    tensors = load_file(folder / "model.safetensors") | changes
    kept = {name: value for name, value in tensors.items() if value is not None}
    save_file(kept, folder / "edited", {"format": "pt"})
    (folder / "edited").replace(folder / "model.safetensors")
