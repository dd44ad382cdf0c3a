"""Sampling alone with transformers' `generate`, a step's responses in one batch."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from scripts.benchmark.workload import Recorder, Result, Workload, count_response_tokens, run_worker


def measure(workload: Workload) -> Result:
    tokenizer = AutoTokenizer.from_pretrained(workload.model, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(
        workload.model, dtype=workload.dtype, use_kernels=False
    ).to(workload.device)
    # Replaced rather than overridden, so that none of the checkpoint's own sampling defaults apply.
    model.generation_config = GenerationConfig(
        do_sample=True,
        temperature=1.0,
        top_k=0,
        num_return_sequences=workload.samples,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )

    @torch.inference_mode()
    def sample(prompts: list[list[int]], max_new_tokens: int) -> list[list[int]]:
        batch = tokenizer.pad({"input_ids": prompts}, return_tensors="pt").to(workload.device)
        prompt_width = batch["input_ids"].shape[1]
        sequences = model.generate(**batch, max_new_tokens=max_new_tokens)
        return sequences[:, prompt_width:].tolist()

    sample([tokenizer.encode("Warm up.")], max_new_tokens=4)
    torch.manual_seed(workload.seed)
    recorder = Recorder(workload.device, rest="sampling")
    for step in range(workload.steps):
        responses = sample(workload.prompt_ids(tokenizer, step), workload.max_new_tokens)
        recorder.add_tokens(count_response_tokens(responses, tokenizer.eos_token_id))
        recorder.end_step()
    return recorder.result()


if __name__ == "__main__":
    run_worker(measure)
