"""Token ids in, token ids out: the samplers. Nothing here knows about prompts or rewards."""
