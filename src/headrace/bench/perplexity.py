"""Perplexity, and divergence from another run, by llama-perplexity's method.

A text is cut into chunks. Each is read from an empty state, and only its second half is scored.
"""

from collections.abc import Generator, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np

from headrace.engine.engine import Engine
from headrace.errors import HeadraceError
from headrace.formats.kl_base import DEPTH, KlBase, write_kl_base
from headrace.progress import Progress, silent

SLAB_ROWS = 16  # predictions worked on at once, so that little is held beside one chunk's logits
STAGE = "Scoring"


class Comparison(NamedTuple):
    """Each field has one value for each scored token."""

    loss: np.ndarray  # the negative log-probability of the right token
    base_loss: np.ndarray
    divergence: np.ndarray
    same_top: np.ndarray  # 1 where both runs like the same token best, else 0


def cut_into_chunks(tokens: list[int], length: int, source: Path) -> np.ndarray:
    """[chunks, length]. Tokens after the last whole chunk are dropped."""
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
            for log_probs, answers in _predictions(engine, chunk):
                parts.append(_loss(log_probs, answers))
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
        for log_probs, answers in _predictions(engine, chunk):
            parts.append(np.stack(_compare(log_probs, base.log_probs(scored, len(answers)), answers)))
            scored += len(answers)
        table = np.concatenate(parts, axis=1)
        yield Comparison(*table)


def _predictions(engine: Engine, chunk: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Slabs of log-probabilities, [rows, vocabulary], each with the tokens that came next, [rows]."""
    ids, first = chunk[:-1].tolist(), len(chunk) // 2
    if engine.tokenizer.adds_bos:
        ids[0] = engine.tokenizer.bos  # for the model only: a base file keeps the text's own token
    logits, answers = engine.logits(ids, first), chunk[first + 1 :]
    for start in range(0, len(answers), SLAB_ROWS):
        rows = slice(start, start + SLAB_ROWS)
        yield logits[rows].double().log_softmax(dim=1).numpy(), answers[rows]


def _loss(log_probs: np.ndarray, answers: np.ndarray) -> np.ndarray:
    loss: np.ndarray = -log_probs[np.arange(len(answers)), answers]
    return loss


def _compare(log_probs: np.ndarray, base: np.ndarray, answers: np.ndarray) -> Comparison:
    known = base > -DEPTH  # anything lower may be the file's floor, not the model's opinion
    return Comparison(
        loss=_loss(log_probs, answers),
        base_loss=_loss(base, answers),
        divergence=(np.exp(base) * (base - log_probs)).sum(axis=1, where=known),
        same_top=log_probs.argmax(axis=1) == base.argmax(axis=1),
    )
