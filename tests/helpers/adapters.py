"""Adapters made and read by stock peft, to compare ours with."""

import warnings

import peft
import torch
import transformers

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


@torch.no_grad()
def assert_export_acts_as_trained(trainer_policy, exported):
    """Compare an export with the policy of a trainer, whose model may attend through layouts."""
    from rlhf.models.multimodal import set_text_attention

    set_text_attention(trainer_policy.model, "eager")
    assert_same_logits(exported, trainer_policy.model)
