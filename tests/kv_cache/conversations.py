"""Prompts and requests for the tests of the prefix cache."""

from support.serving import Asker, ids

MAIN, OTHER = ids(200, 0), ids(200, 1)


def ask(server, prompt, tokens=2, **fields):
    """How many tokens were reused, and the prompt with its reply."""
    asker = Asker(server, prompt, tokens, **fields)
    return asker.checked().cached, asker.history
