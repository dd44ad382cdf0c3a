# Planned, not run: the same task with Llama 3.3 70B, on 64 GPUs of 80 GB and vLLM servers beside them.
defaults:
  - math_grpo_7b
model: {name: meta-llama/Llama-3.3-70B-Instruct}
rollout: {prompts: 256, max_new_tokens: 8192}
update: {microbatch_tokens: 9216}
# Give your own servers' addresses. docs/async.md says how to start them.
vllm: {urls: ["http://127.0.0.1:8000"]}
