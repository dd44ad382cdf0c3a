"""Talk to a trained model, beside the model that it began from.

Each line of input is one message. An empty line starts a new conversation, and Ctrl-D ends it all.
"""

import argparse
import sys
from collections.abc import Iterator, Sequence

from rlhf import cli
from rlhf.arguments import add_result_arguments
from rlhf.errors import UserError
from rlhf.tracking.console import printable, show_messages


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    parser = argparse.ArgumentParser("rlhf chat", description=__doc__)
    add_result_arguments(parser)
    parser.add_argument("--alone", action="store_true", help="do not load the base model too")
    parser.add_argument("--temperature", type=float, default=0.0, help="default: 0, for greedy")
    parser.add_argument("--max-new-tokens", type=int, metavar="N", help="default: the run's limit")
    options = parser.parse_args(arguments)
    return cli.as_exit_status(lambda: _chat(options))


def _chat(options: argparse.Namespace) -> None:
    if not options.temperature >= 0:
        raise UserError("--temperature must be at least 0.")
    if options.max_new_tokens is not None and options.max_new_tokens < 1:
        raise UserError("--max-new-tokens must be at least 1.")
    show_messages()
    from rlhf.results.chat import open_conversations
    from rlhf.results.stored import find_result

    result = find_result(options.result, options.best, options.base, options.trust_remote_code)
    conversations = open_conversations(
        result, not options.alone, options.temperature, options.max_new_tokens
    )
    print("Type a message. An empty line starts anew, and Ctrl-D ends.", file=sys.stderr)
    for message in _typed_messages():
        for label, conversation in conversations.items():
            if not message.strip():
                conversation.clear()
                continue
            try:
                print(printable(f"{label}: {conversation.reply(message)}"), flush=True)
            except UserError as error:  # The models stay loaded for the next message.
                print(printable(f"{label}: {error}"), file=sys.stderr)


def _typed_messages() -> Iterator[str]:
    while True:
        try:
            yield input("> " if sys.stdin.isatty() else "")
        except EOFError:
            return


if __name__ == "__main__":
    sys.exit(main())
