"""`headrace perplexity`."""

from contextlib import closing
from pathlib import Path
from typing import Annotated

from typer import Option

from headrace.cli.console import Display, say
from headrace.cli.options import CONTEXT_FLAGS, Loader, loads_a_model
from headrace.cli.text_input import read_text
from headrace.config import MIN_CHUNK_LENGTH
from headrace.errors import HeadraceError
from headrace.formats.atomic import check_destination

DEFAULT_LENGTH = 512


@loads_a_model
def perplexity(
    load: Loader,
    file: Annotated[Path | None, Option("-f", "--file", help="The text to score.")] = None,
    length: Annotated[
        int | None,
        Option(*CONTEXT_FLAGS, min=MIN_CHUNK_LENGTH, help=f"Tokens in a chunk. Default: {DEFAULT_LENGTH}."),
    ] = None,
    chunks: Annotated[int, Option(min=-1, help="Most chunks to score; -1: all.")] = -1,
    base: Annotated[
        Path | None, Option("--kl-divergence-base", "--save-all-logits", help="The file of saved logits.")
    ] = None,
    divergence: Annotated[
        bool, Option("--kl-divergence", help="Compare with the saved logits, and write nothing.")
    ] = False,
) -> None:
    """Measure perplexity or KL divergence, as llama-perplexity does."""
    if chunks == 0:
        raise HeadraceError("--chunks 0 leaves nothing to score")
    max_chunks = chunks if chunks > 0 else None
    if divergence and base:
        _compare(load, base, length, max_chunks)
    elif divergence:
        raise HeadraceError("--kl-divergence needs --kl-divergence-base, the file to compare with")
    elif file:
        _score(load, file, length or DEFAULT_LENGTH, max_chunks, base)
    else:
        raise HeadraceError("give a text to score with -f, or compare with a base file with --kl-divergence")


def _score(load: Loader, file: Path, length: int, max_chunks: int | None, save_to: Path | None) -> None:
    from headrace.formats.kl_base import KL_BASE

    text = read_text(file).rstrip()  # blank lines at the end could make up one more chunk
    if save_to:
        check_destination(save_to, KL_BASE)

    from headrace.bench.perplexity import perplexity_lines, score, split_into_chunks

    with load(length) as engine, Display() as display:
        chunks = split_into_chunks(engine.tokenizer.encode(text, parse_special=False), length, file)
        with closing(score(engine, chunks[:max_chunks], save_to, display)) as scores:
            display.print_results(perplexity_lines(scores))


def _compare(load: Loader, path: Path, length: int | None, max_chunks: int | None) -> None:
    from headrace.formats.kl_base import KlBase

    base = KlBase(path)
    stored_length = base.chunks.shape[1]
    if length not in (None, stored_length):
        say(f"Warning: -c {length} is ignored, because {base.path} has chunks of {stored_length} tokens")

    from headrace.bench.perplexity import compare, comparison_lines

    with load(stored_length) as engine, Display() as display:
        display.print_results(comparison_lines(compare(engine, base, max_chunks, display)))
