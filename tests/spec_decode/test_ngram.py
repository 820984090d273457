from itertools import islice

import pytest

from headrace.spec_decode.ngram import NGRAM_PRIORS, NgramProposer
from headrace.spec_decode.policy import AcceptanceRates


def drafts(proposer, history, count):
    proposer.update(history[:-1], history[-1])
    return [token for token, _ in islice(proposer.drafts(), count)]


@pytest.mark.parametrize("indexed", [0, 1, 15, 27])
def test_drafts_continue_the_longest_match(indexed):
    history = [1, 2, 3, 4, 50, 51, 9, 9, 3, 4, 60, 61, *range(100, 112), 1, 2, 3, 4]
    proposer = NgramProposer(AcceptanceRates(NGRAM_PRIORS))
    proposer.update(history[:indexed], history[indexed])
    assert drafts(proposer, history, 3) == [50, 51, 9]
    assert drafts(proposer, [*history, 70], 3) == []
    assert drafts(proposer, [*history, 70, 71, 70, 71], 5) == [70, 71, 70, 71, 70]
    assert drafts(proposer, history[:10], 2) == [50, 51]  # after a rewind
