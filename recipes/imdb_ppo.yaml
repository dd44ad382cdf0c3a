# PPO against imdb_rm's result teaches distilgpt2 to continue the openings of real film reviews positively.
# The reviews are those of Kaushik, Hovy and Lipton (2020). `python -m scripts.pipeline` says where to get them, and writes data/imdb.
model:
  name: distilbert/distilgpt2
data:
  path: data/imdb/openings
reward:
  model: runs/imdb_rm/final
algorithm: ppo
kl: {coef: 0.05}
run: {steps: 16}
rollout: {prompts: 24, max_new_tokens: 10}
eval:
  every: 8
  limit: 128
  # Sampled, since the greedy continuation of a model this small says little about the rest.
  temperature: 1.0
  # Neither is trained on. The verdict is that of the first.
  rewards:
    sentiment: {model: distilbert/distilbert-base-uncased-finetuned-sst-2-english, label: POSITIVE}
    fluency: {function: "builtin:fluency", kwargs: {model: openai-community/gpt2}}
