"""Statistics with llama-perplexity's labels and spacing, which scripts search for."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from headrace.bench.perplexity import Comparison

_HEADING = (
    "chunk             PPL               ln(PPL(Q)/PPL(base))          KL Divergence"
    "              Δp RMS            Same top p"
)
_UPPER = {"Maximum": 100, "99.9%": 99.9, "99.0%": 99, "95.0%": 95, "90.0%": 90}
_LOWER = {"10.0%": 10, " 5.0%": 5, " 1.0%": 1, " 0.1%": 0.1, "Minimum": 0}
_DIVERGENCE_PERCENTILES = {**_UPPER, "Median": 50, **_LOWER}
_CHANGE_PERCENTILES = {**_UPPER, "75.0%": 75, "Median": 50, "25.0%": 25, **_LOWER}


class Estimate(NamedTuple):
    value: float
    error: float  # one standard error

    def __format__(self, spec: str) -> str:
        return f"{self.value:{spec}} ± {self.error:{spec}}"


def perplexity_lines(losses_so_far: Iterable[np.ndarray]) -> Iterator[str]:
    """A line for each chunk, then the estimate."""
    for chunk, losses in enumerate(losses_so_far, 1):
        perplexity = _exp_mean(losses)
        yield f"[{chunk}]{perplexity.value:.4f},"
    yield f"Final estimate: PPL = {perplexity.value:.4f} +/- {perplexity.error:.5f}"


def comparison_lines(tokens_so_far: Iterable[Comparison]) -> Iterator[str]:
    """A table with a row for each chunk, then the statistics."""
    for chunk, tokens in enumerate(tokens_so_far, 1):
        if chunk == 1:
            yield _HEADING
        yield (
            f"{chunk:4}    {_exp_mean(tokens.loss):9.4f}    {_mean(tokens.loss - tokens.base_loss):10.5f}"
            f"    {_mean(tokens.divergence):10.5f}    {_root_mean_square(_change(tokens)):6.3f} %"
            f"    {_mean(100 * tokens.same_top):6.3f} %"
        )
    for section in (_perplexity_section, _divergence_section, _probability_section):
        yield ""
        yield from section(tokens)
    # llama.cpp pads this label to "Mean    KLD", which a search for the plain words would miss.
    yield ""
    yield f"Mean KLD: {_mean(tokens.divergence):.6f} over {len(tokens.divergence)} tokens"


def _perplexity_section(tokens: Comparison) -> Iterator[str]:
    loss, base_loss = tokens.loss, tokens.base_loss
    ours, base = _exp_mean(loss), _exp_mean(base_loss)
    difference = Estimate(ours.value - base.value, _mean(ours.value * loss - base.value * base_loss).error)
    spread = loss.std() * base_loss.std()
    correlation = ((loss - loss.mean()) * base_loss).mean() / spread if spread else math.nan
    yield "====== Perplexity statistics ======"
    yield f"Mean PPL(Q)                   : {ours:10.6f}"
    yield f"Mean PPL(base)                : {base:10.6f}"
    yield f"Cor(ln(PPL(Q)), ln(PPL(base))): {100 * correlation:6.2f}%"
    yield f"Mean ln(PPL(Q)/PPL(base))     : {_mean(loss - base_loss):10.6f}"
    yield f"Mean PPL(Q)/PPL(base)         : {_exp_mean(loss - base_loss):10.6f}"
    yield f"Mean PPL(Q)-PPL(base)         : {difference:10.6f}"


def _divergence_section(tokens: Comparison) -> Iterator[str]:
    yield "====== KL divergence statistics ======"
    yield f"Mean    KLD: {_mean(tokens.divergence):10.6f}"
    for label, rank in _DIVERGENCE_PERCENTILES.items():
        yield f"{label:7} KLD: {np.percentile(tokens.divergence, rank):10.6f}"


def _probability_section(tokens: Comparison) -> Iterator[str]:
    def percent(estimate: Estimate) -> str:
        return f"{estimate.value:6.3f} ± {estimate.error:5.3f} %"

    change = _change(tokens)
    yield "====== Token probability statistics ======"
    yield f"Mean    Δp: {percent(_mean(change))}"
    for label, rank in _CHANGE_PERCENTILES.items():
        yield f"{label:7} Δp: {np.percentile(change, rank):6.3f}%"
    yield f"RMS Δp    : {percent(_root_mean_square(change))}"
    yield f"Same top p: {percent(_mean(100 * tokens.same_top))}"


def _change(tokens: Comparison) -> np.ndarray:
    """How much likelier the right token became, in percentage points."""
    change: np.ndarray = 100 * (np.exp(-tokens.loss) - np.exp(-tokens.base_loss))
    return change


def _mean(values: np.ndarray) -> Estimate:
    return Estimate(values.mean(), values.std() / math.sqrt(max(len(values) - 1, 1)))


def _exp_mean(values: np.ndarray) -> Estimate:
    mean, error = _mean(values)
    return Estimate(np.exp(mean), np.exp(mean) * error)


def _root_mean_square(values: np.ndarray) -> Estimate:
    mean, error = _mean(values**2)
    root = math.sqrt(mean)
    return Estimate(root, error / (2 * root) if root else 0.0)
