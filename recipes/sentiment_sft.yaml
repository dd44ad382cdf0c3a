# SFT teaches distilgpt2 to finish generated film reviews, half of them kind and half harsh.
stage: sft
model:
  name: distilbert/distilgpt2
data:
  path: builtin:reviews
run: {steps: 12}
eval: {every: 6}
checkpoint: {best: eval/loss}
