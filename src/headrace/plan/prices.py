"""What an expert costs the CPU lane, as against bringing it over the link.

In each layer the lane takes absent experts, the quietest first, for as long as that shortens the longer of
the two waits. So these prices set its share.
"""

from typing import NamedTuple

from headrace.kernels.mailbox import CROSSING

HIGHEST_PRICE = CROSSING << 16  # more than all of a layer's experts cost the link


class Prices(NamedTuple):
    """Of an expert, in units of which one that crosses the link takes `CROSSING`."""

    first: int  # for its first token
    further: int  # for each other

    @staticmethod
    def for_share(share: float) -> "Prices":
        """At which the lane takes that share of the absent experts, whatever their tokens."""
        return Prices(
            round(min(HIGHEST_PRICE, CROSSING * (1 - share) / share)) if share else HIGHEST_PRICE, 0
        )


IDLE = Prices.for_share(0)


class LaneRates(NamedTuple):
    """Bytes of experts a second."""

    link: float
    first: float  # that the lane reads and computes for one token
    further: float  # that it computes for one more

    @property
    def prices(self) -> Prices:
        return Prices(*(round(CROSSING * self.link / rate) for rate in (self.first, self.further)))
