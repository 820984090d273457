"""`headrace synth`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from headrace.cli.console import Display, say
from headrace.sizes import format_size

NAMES = (
    "qwen3moe-30b, qwen35moe-35b, qwen35moe-122b, qwen35-27b, qwen3-coder-next, qwen38-flash-next, "
    "mixtral-8x7b, mixtral-8x22b, llama31-8b, llama4-scout, gpt-oss-20b, gpt-oss-120b, glm45-air, "
    "glm47-flash, glm52, glm53-flash, deepseek-v4-flash, deepseek-v41-flash, "
    "gemma4-26b, nemotron-nano-9b, nemotron-nano-30b, granite4-h-small, lfm2-24b, kimi-linear-48b, "
    "ling3-flash, mistral-small4, minimax-m2 or minimax-m3."
)


def synth(
    name: Annotated[str, Argument(metavar="NAME", help=NAMES)],
    out: Annotated[Path, Argument(metavar="OUT.gguf", help="The file to write.", dir_okay=False)],
    layers: Annotated[int | None, Option(min=1, max=1024, help="Default: the real model's.")] = None,
    vocab: Annotated[int | None, Option(min=1, max=1 << 20, help="Default: the real model's.")] = None,
    seed: Annotated[int, Option("-s", "--seed", min=0, help="The same seed gives the same file.")] = 0,
    mtp: Annotated[bool, Option("--mtp", help="Write only its draft head, for -md.")] = False,
    mtp_wrong: Annotated[
        float | None, Option(metavar="SHARE", help="Make the head sure of every token, and wrong this often.")
    ] = None,
    expert_type: Annotated[
        str | None, Option(metavar="TYPE", help="The quant type of the routed experts, such as IQ4_KS.")
    ] = None,
) -> None:
    """Write a synthetic model: a real model's shapes, with weights that make it count."""
    from headrace.bench.synthetic.writer import write_synthetic

    with Display() as display:
        write_synthetic(
            name, out, layers, vocab, seed, display, mtp=mtp, mtp_wrong=mtp_wrong, expert_type=expert_type
        )
    say(f"Wrote {out} ({format_size(out.stat().st_size)})")
