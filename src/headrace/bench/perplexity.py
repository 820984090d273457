"""Perplexity and KL divergence, by llama-perplexity's method.

A text is split into chunks. Each is prefilled from an empty state, and only its second half is scored.
The report has llama-perplexity's labels and spacing, because scripts search for them.
"""

import math
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np

from headrace.engine.engine import Engine
from headrace.errors import HeadraceError
from headrace.formats.kl_base import LOG_PROB_RANGE, KlBase, write_kl_base
from headrace.progress import Progress, silent

BATCH_ROWS = 16  # rows of logits converted to float64 at once, to bound memory
STAGE = "Scoring"
_HEADING = (
    "chunk             PPL               ln(PPL(Q)/PPL(base))          KL Divergence"
    "              Δp RMS            Same top p"
)

_UPPER = {"Maximum": 100, "99.9%": 99.9, "99.0%": 99, "95.0%": 95, "90.0%": 90}
_LOWER = {"10.0%": 10, " 5.0%": 5, " 1.0%": 1, " 0.1%": 0.1, "Minimum": 0}
_DIVERGENCE_PERCENTILES = {**_UPPER, "Median": 50, **_LOWER}
_CHANGE_PERCENTILES = {**_UPPER, "75.0%": 75, "Median": 50, "25.0%": 25, **_LOWER}


class Comparison(NamedTuple):
    """A run against a base run. Each field is [scored tokens]."""

    loss: np.ndarray  # the negative log-probability of the target token
    base_loss: np.ndarray
    divergence: np.ndarray
    same_top: np.ndarray  # 1 where both runs have the same argmax, else 0


def split_into_chunks(tokens: list[int], length: int, source: Path) -> np.ndarray:
    """Returns [chunks, length]. Tokens after the last whole chunk are dropped."""
    if len(tokens) < 2 * length:
        raise HeadraceError(
            f"{source} has {len(tokens)} tokens, and chunks of {length} need at least {2 * length}; "
            "give a longer text or a smaller -c"
        )
    return np.array(tokens[: len(tokens) // length * length]).reshape(-1, length)


def score(
    engine: Engine, chunks: np.ndarray, save_to: Path | None = None, progress: Progress = silent
) -> Generator[np.ndarray, None, None]:
    """After each chunk, yields the losses of all tokens so far. `save_to` becomes a KL base file."""
    with ExitStack() as stack:
        save = save_to and stack.enter_context(write_kl_base(save_to, chunks, engine.vocabulary_size))
        losses = np.empty(0)
        for done, chunk in enumerate(chunks):
            progress(STAGE, done, len(chunks))
            parts = [losses]
            for log_probs, targets in _predictions(engine, chunk):
                parts.append(_loss(log_probs, targets))
                if save:
                    save(log_probs)
            losses = np.concatenate(parts)
            yield losses


def compare(
    engine: Engine, base: KlBase, max_chunks: int | None = None, progress: Progress = silent
) -> Iterator[Comparison]:
    """After each chunk of the base file, yields the comparison of all tokens so far."""
    if base.vocabulary_size != engine.vocabulary_size:
        raise HeadraceError(
            f"{base.path} was written for a vocabulary of {base.vocabulary_size} tokens, "
            f"and {engine.file.path} has {engine.vocabulary_size}"
        )
    chunks = base.chunks[:max_chunks]
    table = np.empty((len(Comparison._fields), 0))
    scored = 0
    for done, chunk in enumerate(chunks):
        progress(STAGE, done, len(chunks))
        parts = [table]
        for log_probs, targets in _predictions(engine, chunk):
            parts.append(np.stack(_compare(log_probs, base.log_probs(scored, len(targets)), targets)))
            scored += len(targets)
        table = np.concatenate(parts, axis=1)
        yield Comparison(*table)


def _predictions(engine: Engine, chunk: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields batches of log-probabilities, [rows, vocabulary], with their target tokens, [rows]."""
    ids, first = chunk[:-1].tolist(), len(chunk) // 2
    if engine.tokenizer.adds_bos:
        ids[0] = engine.tokenizer.bos  # for the model only: a base file keeps the text's own token
    logits, targets = engine.logits(ids, first), chunk[first + 1 :]
    for start in range(0, len(targets), BATCH_ROWS):
        rows = slice(start, start + BATCH_ROWS)
        yield logits[rows].double().log_softmax(dim=1).numpy(), targets[rows]


def _loss(log_probs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    loss: np.ndarray = -log_probs[np.arange(len(targets)), targets]
    return loss


def _compare(log_probs: np.ndarray, base: np.ndarray, targets: np.ndarray) -> Comparison:
    known = base > -LOG_PROB_RANGE  # anything lower may be the file's floor, not the model's value
    return Comparison(
        loss=_loss(log_probs, targets),
        base_loss=_loss(base, targets),
        divergence=(np.exp(base) * (base - log_probs)).sum(axis=1, where=known),
        same_top=log_probs.argmax(axis=1) == base.argmax(axis=1),
    )


class Estimate(NamedTuple):
    value: float
    error: float  # one standard error

    def __format__(self, spec: str) -> str:
        return f"{self.value:{spec}} ± {self.error:{spec}}"


def perplexity_lines(losses_so_far: Iterable[np.ndarray]) -> Iterator[str]:
    """Yields a line for each chunk, then the final estimate."""
    for chunk, losses in enumerate(losses_so_far, 1):
        perplexity = _exp_mean(losses)
        yield f"[{chunk}]{perplexity.value:.4f},"
    yield f"Final estimate: PPL = {perplexity.value:.4f} +/- {perplexity.error:.5f}"


def comparison_lines(tokens_so_far: Iterable[Comparison]) -> Iterator[str]:
    """Yields a table with a row for each chunk, then the statistics."""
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
    """The change in each target token's probability, in percentage points."""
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
