# A reward model on distilgpt2 learns to prefer the kinder of two generated reviews.
defaults: [sentiment_sft]
stage: reward_model
run: {steps: 40}
supervised: {batch_size: 16}
optim: {schedule: cosine}
eval: {every: 20}
