# GRPO teaches a model to write small Python functions, which are run against tests under bubblewrap.
data:
  path: builtin:list_functions
reward:
  function: builtin:code
algorithm: grpo
kl: {coef: 0.0}

presets:
  gpu:
    model: {name: Qwen/Qwen2.5-0.5B-Instruct}
    data:
      template: "{prompt} Give it in one block of code."
    run: {steps: 60}
    rollout: {prompts: 32, samples: 8, max_new_tokens: 256}
    optim: {lr: 2.0e-6}
    eval: {every: 10}
  cpu:
    model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
    data:
      # The reply is begun as far as `return`, so the model writes one expression.
      prompt_column: started
      system_prompt: You write Python.
    run: {steps: 20}
    rollout: {prompts: 12, samples: 6, max_new_tokens: 24, temperature: 1.2, stop: ["\n"]}
    eval: {every: 10}
