"""The sampling flags of `run` and `serve`."""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

from typer import Option


def _from_file(text: str) -> str:
    return f"{text} Default: the model's, or llama.cpp's."


@dataclass(frozen=True)
class SamplingOptions:
    """Those that a model's file can suggest are None unless given."""

    heading: ClassVar = "Sampling"

    temperature: Annotated[
        float | None,
        Option("--temp", "--temperature", help=_from_file("0: always the likeliest.")),
    ] = None
    top_k: Annotated[int | None, Option(help=_from_file("Sample from this many tokens; 0: all."))] = None
    top_p: Annotated[float | None, Option(help=_from_file("Nucleus sampling; 1: off."))] = None
    min_p: Annotated[
        float | None,
        Option(help=_from_file("Drop tokens under this share of the best.")),
    ] = None
    repeat_penalty: Annotated[float | None, Option(help=_from_file("Scales recent logits; 1: off."))] = None
    repeat_last_n: Annotated[int | None, Option(help=_from_file("Tokens to penalize; -1: all."))] = None
    presence_penalty: Annotated[float, Option(help="Subtracted once per recent token.")] = 0.0
    frequency_penalty: Annotated[float, Option(help="Subtracted for each recent use.")] = 0.0
    seed: Annotated[int, Option("-s", "--seed", help="-1: a random seed.")] = -1

    def __post_init__(self) -> None:
        from headrace.engine.sampler import SamplingParams

        SamplingParams(**self.given)  # a bad value is refused before the model loads

    @property
    def given(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value != getattr(SamplingOptions, name)}
