"""Make the policy say what a test wants, whichever sampler runs."""

from rlhf.inference.sampling import StopRule


def script_policy(monkeypatch, tokenizer, *turns):
    """Have the policy write the first text, and each further one after the text before it."""
    scripts = [tokenizer.encode(text) for text in turns]
    extend = StopRule.extend

    def extend_by_script(rule, response, token, logprob):
        if response.ending is not None:
            return False
        history = tokenizer.decode(response.prompt)
        turn = sum(text in history for text in turns[:-1])
        return extend(rule, response, scripts[turn][len(response.tokens)], logprob)

    monkeypatch.setattr(StopRule, "extend", extend_by_script)
