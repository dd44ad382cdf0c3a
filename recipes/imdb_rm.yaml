# A small encoder learns from people's labels which of two film reviews is the positive one.
# The pairs are those of Kaushik, Hovy and Lipton (2020). `python -m scripts.pipeline` says where to get them, and writes data/imdb.
stage: reward_model
model:
  name: sentence-transformers/all-MiniLM-L6-v2
data:
  path: data/imdb/pairs
run: {dir: runs/imdb_rm}
# The short reviews teach the most for their cost, and are the most like what the policy will write.
supervised: {batch_size: 8, epochs: 1, max_tokens: 160}
optim: {lr: 2.0e-4, schedule: linear, warmup_steps: 4}
eval: {every: 100}
