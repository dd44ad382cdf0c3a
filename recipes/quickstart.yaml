# PPO teaches a 135M model to answer generated word problems briefly, in minutes on a CPU.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  path: builtin:word_problems
  prompt_column: question
  answer_column: answer
reward:
  function: rlhf.rewards.gsm8k:brief_answer_reward
  unfinished_score: 0.0
algorithm: ppo
kl: {coef: 0.02}
run: {steps: 8}
rollout: {prompts: 32, max_new_tokens: 32, temperature: 0.7}
update: {minibatches: 2}
eval: {every: 4}
