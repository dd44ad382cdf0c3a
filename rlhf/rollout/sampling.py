"""Where the samplers' token ids meet text: a response becomes a reply, or an episode."""

from rlhf.data.episode import Episode, Transcript
from rlhf.data.thoughts import Reply, ReplyReader
from rlhf.errors import RunError
from rlhf.inference.sampling import Response


def decode_response(response: Response, reader: ReplyReader) -> Reply:
    """Return the text of a response that has ended."""
    if not sum(response.logprobs) <= 0:  # a NaN fails this comparison too
        raise RunError(
            "The policy's logits are not finite. "
            "Resume from an earlier checkpoint with a lower optim.lr."
        )
    # An EOS that only the model's config declares is no special token to the tokenizer.
    tokens = response.tokens[:-1] if response.ending == "eos" else response.tokens
    return reader.read(response.prompt, tokens)


def single_turn_episode(response: Response, reader: ReplyReader) -> Episode:
    """Return the episode that consists of one response, which has ended."""
    assert response.ending is not None
    reply = decode_response(response, reader)
    return Episode(
        tokens=response.prompt + response.tokens,
        actions=[False] * len(response.prompt) + [True] * len(response.tokens),
        logprobs=response.logprobs,
        kept_sets=response.kept_sets,
        ending=response.ending,
        transcript=Transcript(response=reply.text, thought=reply.thought, answer=reply.answer),
    )
