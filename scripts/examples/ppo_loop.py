"""PPO in a loop of your own: distilgpt2 learns to be brief. Run it with python or torchrun."""

import rlhf
from rlhf.algorithms import GAE, Clip


def brevity(completions: list[str]) -> list[float]:
    return [-len(text) / 100 for text in completions]


world = rlhf.World()  # one process, or torchrun's ranks
policy = rlhf.Policy.load("distilbert/distilgpt2", world, value_head=True, reference=True)
prompts = rlhf.Prompts.load("builtin:review_openings", policy)
generator = rlhf.Generator(policy, max_new_tokens=32)
reward = rlhf.Reward(brevity)
kl = rlhf.KL(coef=0.05, target=6.0)
updater = rlhf.Updater(policy, Clip(), kl, lr=1e-5, epochs=2, minibatches=2)

for batch in prompts.batches(size=16, steps=10):
    rollout = rlhf.collect(generator, reward, batch, samples=2)
    experience = rlhf.make_experience(rollout, policy, policy.reference, GAE(), kl)
    metrics = updater.update(experience)
    kl.adapt(experience)
    if world.is_main:
        print(rollout.metrics["reward/mean"], metrics["kl/ref"])

policy.save("final")
world.close()
