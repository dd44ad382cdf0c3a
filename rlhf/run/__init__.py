"""From a config to a run: `plan.prepare` checks it without weights, and `plan.build` makes it."""
