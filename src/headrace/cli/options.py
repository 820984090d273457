"""The options that several commands share, above all those that load a model."""

import functools
import inspect
import os
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from typer import Argument, Exit, Option

import headrace
from headrace.cli.console import Display
from headrace.config import CACHE_TYPES, MAX_DRAFT_TOKENS, NGRAM, EngineConfig
from headrace.errors import HeadraceError
from headrace.sizes import parse_rate, parse_size
from headrace.version import build_info

if TYPE_CHECKING:
    from headrace.api.llm import LLM

CONTEXT_FLAGS = ("-c", "--ctx-size")
SHARE_FLAGS = ("--cpu-share", "--moe-cache-cpu-share")
DRAFT_COUNT_FLAGS = ("--spec-draft-n-max", "--draft-max", "--draft-n", "--draft")
DRAFT_MODEL_FLAGS = ("-md", "--spec-draft-model", "--model-draft")
DRAFT_REPO_FLAGS = ("-hfd", "-hfrd", "--spec-draft-hf", "--hf-repo-draft")


def _print_version(asked: bool) -> None:
    if asked:
        print(build_info(), flush=True)
        raise Exit


def _device_name(name: str) -> str:
    """Also reads llama.cpp's names."""
    return "cpu" if name == "none" else re.sub(r"\bCUDA([0-9]+)\b", r"cuda:\1", name)


Version = Annotated[
    bool, Option("--version", callback=_print_version, is_eager=True, help="Show the version and commit.")
]
Device = Annotated[
    str, Option("-dev", "--device", metavar="NAME", callback=_device_name, help="auto, cpu, cuda or cuda:N.")
]
Context = Annotated[
    int | None,
    Option(*CONTEXT_FLAGS, min=0, metavar="N", help="Context in tokens; 0: as trained. Default: what fits."),
]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
Host = Annotated[str, Option(metavar="ADDRESS", help="The address to listen on.")]
Port = Annotated[int, Option(min=0, max=65535, help="The port to listen on.")]
AllowedHostsOption = Annotated[
    str | None, Option(metavar="NAME,...", help="Host names to accept besides localhost; * is any.")
]


@dataclass(frozen=True)
class Loader:
    """The flags that load a model. They are validated at once; calling the object loads the engine."""

    heading: ClassVar = "Loading the model"
    needs_model: ClassVar = True

    model: Annotated[
        str | None,
        Argument(metavar="MODEL", help="A GGUF file or shard, a Hugging Face folder, or owner/repo[:quant]."),
    ] = None
    model_flag: Annotated[
        str | None, Option("-m", "--model", metavar="MODEL", help="Another way to give MODEL.")
    ] = None
    hf_repo: Annotated[
        str | None, Option("-hf", "-hfr", "--hf-repo", metavar="REPO", help="A MODEL that is on the hub.")
    ] = None
    hf_file: Annotated[
        str | None, Option("-hff", "--hf-file", metavar="FILE", help="Its file, in place of a quant.")
    ] = None
    hf_token: Annotated[
        str | None, Option("-hft", "--hf-token", metavar="TOKEN", help="For the hub. Default: HF_TOKEN.")
    ] = None
    offline: Annotated[bool, Option("--offline", help="Use only what has been downloaded.")] = False
    device: Annotated[
        str,
        Option(
            "-dev",
            "--device",
            metavar="LIST",
            callback=_device_name,
            help="auto, cpu, cuda, or cuda:0,cuda:1.",
        ),
    ] = "auto"
    rpc: Annotated[
        str | None, Option(metavar="LIST", help="Workers on other machines, each as HOST:PORT.")
    ] = None
    split_mode: Annotated[
        str, Option("-sm", "--split-mode", metavar="MODE", help="Among devices: auto, none, layer or expert.")
    ] = "auto"
    tensor_split: Annotated[
        str | None,
        Option(
            "-ts", "--tensor-split", metavar="LIST", help="Their proportions, as in 3,1. Default: fastest."
        ),
    ] = None
    vram: Annotated[
        str | None, Option(metavar="SIZE", help="Most GPU memory to take, as in 8GiB. Default: what is free.")
    ] = None
    ram: Annotated[
        str | None, Option(metavar="SIZE", help="Most host memory to hold weights in. Default: what is free.")
    ] = None
    pin: Annotated[
        str, Option(metavar="WAY", help="auto pins the file's pages if the driver can; copy pins a copy.")
    ] = "auto"
    pin_limit: Annotated[
        str | None, Option(metavar="SIZE", help="Most host memory to pin. Default: what the system grants.")
    ] = None
    mirrors: Annotated[
        list[str] | None,
        Option("--mirror", metavar="DIR", help="A copy of the model on another drive. May be repeated."),
    ] = None
    link_limit: Annotated[str | None, Option(metavar="RATE", help="Emulate slower PCIe, as in 6GB/s.")] = None
    disk_limit: Annotated[str | None, Option(metavar="RATE", help="Emulate drives of this rate each.")] = None
    cache_type_k: Annotated[
        str, Option("-ctk", "--cache-type-k", metavar="TYPE", help="Cached keys: f16, q8_0 or q4_0.")
    ] = "f16"
    cache_type_v: Annotated[
        str, Option("-ctv", "--cache-type-v", metavar="TYPE", help="Cached values: f16, q8_0 or q4_0.")
    ] = "f16"
    products: Annotated[
        str, Option(metavar="TYPE", help="Matrix products in fp16 or int8. auto takes the faster.")
    ] = "auto"
    experts_used: Annotated[
        int | None, Option(min=1, metavar="N", help="Route each token to fewer experts: faster, but worse.")
    ] = None
    cpu_share: Annotated[
        float | None,
        Option(*SHARE_FLAGS, min=0, max=1, metavar="F", help="Share of missed experts. Default: fastest."),
    ] = None
    threads: Annotated[
        int | None, Option("-t", "--threads", min=-1, metavar="N", help="CPU threads. Default: one per core.")
    ] = None
    deterministic: Annotated[
        bool, Option("--deterministic", help="Repeat output byte for byte, by turning CPU experts off.")
    ] = False
    spec_type: Annotated[
        str, Option(metavar="LIST", help="auto, none, or any of ngram-simple,draft-mtp,draft-simple.")
    ] = "auto"
    spec_draft_n_max: Annotated[
        int, Option(*DRAFT_COUNT_FLAGS, min=0, metavar="N", help="Most draft tokens per reply in a step.")
    ] = MAX_DRAFT_TOKENS
    spec_draft_model: Annotated[
        str | None,
        Option(*DRAFT_MODEL_FLAGS, *DRAFT_REPO_FLAGS, metavar="MODEL", help="A draft model or MTP head."),
    ] = None
    mmproj: Annotated[
        str | None,
        Option(
            "-mm", "--mmproj", metavar="FILE", help="The vision projector. Default: the one beside MODEL."
        ),
    ] = None
    mmproj_auto: Annotated[
        bool, Option("--mmproj-auto/--no-mmproj", " /--no-mmproj-auto", help="Whether to read images.")
    ] = True
    image_min_tokens: Annotated[
        int | None,
        Option(min=-1, metavar="N", help="Scale small images up to this. Default: the projector's."),
    ] = None
    image_max_tokens: Annotated[
        int | None,
        Option(min=-1, metavar="N", help="Scale large images down to this. Default: the projector's."),
    ] = None

    def __post_init__(self) -> None:
        given = [name for name in (self.model, self.model_flag, self.hf_repo) if name]
        if self.needs_model and not given:
            raise HeadraceError("give a MODEL: a GGUF file, a Hugging Face folder, or owner/repo[:quant]")
        if len(given) > 1:
            flag = "-hf" if given[1] is self.hf_repo else "-m"
            raise HeadraceError(f"give one MODEL, not both {given[0]!r} and {flag} {given[1]!r}")
        if self.hf_file and not self.hf_repo:
            raise HeadraceError("--hf-file needs --hf-repo")
        for flag, name in (("--cache-type-k", self.cache_type_k), ("--cache-type-v", self.cache_type_v)):
            if name not in CACHE_TYPES:
                raise HeadraceError(f"{flag} {name!r} is not implemented; use f16, q8_0 or q4_0")
        for flag, text, parse in (
            ("--vram", self.vram, parse_size),
            ("--ram", self.ram, parse_size),
            ("--pin-limit", self.pin_limit, parse_size),
            ("--link-limit", self.link_limit, parse_rate),
            ("--disk-limit", self.disk_limit, parse_rate),
        ):
            with errors_prefixed(flag):
                for entry in () if text is None else text.split(",") if "," in self.device else [text]:
                    parse(entry)
        self.config(None)
        # The hub's client reads these when it is imported, which is later.
        os.environ |= {"HF_TOKEN": self.hf_token} if self.hf_token else {}
        os.environ |= {"HF_HUB_OFFLINE": "1"} if self.offline else {}

    @property
    def name(self) -> str:
        """The model, as `headrace.load` takes it. A folder that is named like a repository is not -hf's."""
        if not self.hf_repo:
            return self.model or self.model_flag or ""
        name = f"{self.hf_repo.partition(':')[0]}:{self.hf_file}" if self.hf_file else self.hf_repo
        return "hf.co/" + name.removeprefix("hf.co/")

    def config(self, context: int | None, slots: int = 1) -> EngineConfig:
        return EngineConfig.parse(self._options(context, slots))

    def __call__(self, context: int | None, slots: int = 1) -> "LLM":
        from headrace.models.resolver import resolve

        options, draft = self._options(context, slots), self.spec_draft_model
        with Display() as display:
            if draft and not Path(draft).is_file():
                options["spec_draft_model"] = resolve(draft, display, mmproj=False)
            return headrace.load(self.name, progress=display, **options)

    def _options(self, context: int | None, slots: int) -> dict[str, Any]:
        """The arguments of `headrace.load`. llama.cpp has several kinds of n-gram lookup, and we have one."""
        keywords = inspect.signature(headrace.load).parameters.keys() - {"model"}
        counts = {name: getattr(self, name) for name in ("threads", "image_min_tokens", "image_max_tokens")}
        return {name: value for name, value in vars(self).items() if name in keywords} | {
            "context": context,
            "slots": slots,
            "mirrors": self.mirrors or (),
            "mmproj": self.mmproj_auto and (self.mmproj or True),
            **{name: count if (count or 0) > 0 else None for name, count in counts.items()},
            "spec_type": re.sub(r"ngram-(mod|cache|map-k4v|map-k)\b", NGRAM, self.spec_type),
        }


@contextmanager
def errors_prefixed(flag: str) -> Iterator[None]:
    """Prefixes an error about a value with the flag that it was given to."""
    try:
        yield
    except HeadraceError as error:
        raise HeadraceError(f"{flag} {error}") from None


def option_group(
    group: type, only: Collection[str] | None = None
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Shows Typer the fields of a dataclass in place of the command's parameter of that type.

    A field keeps its default if the command has a parameter of the same name, or if it is not among `only`.
    The class's `heading`, if it has one, goes above its flags in the help.
    """

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        own = dict(inspect.signature(command).parameters)
        grouped = next(name for name, parameter in own.items() if parameter.annotation is group)
        del own[grouped]
        shared = {
            name: field
            for name, field in inspect.signature(group).parameters.items()
            if name not in own and (only is None or name in only)
        }

        @functools.wraps(command)
        def wrapper(**options: Any) -> None:
            options[grouped] = group(**{name: options.pop(name) for name in shared})
            command(**options)

        parameters = [*own.values(), *shared.values()]
        wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        headings = dict.fromkeys(shared, getattr(group, "heading", None))
        wrapper.headings = getattr(command, "headings", {}) | headings  # type: ignore[attr-defined]
        return wrapper

    return decorate


loads_a_model = option_group(Loader)


def split_commas(flag: str, value: str | None) -> tuple[str, ...]:
    """Splits a flag's comma-separated value."""
    parts = () if value is None else tuple(entry.strip() for entry in value.split(","))
    if "" in parts:  # as from an unset shell variable, which must not leave the server open
        raise HeadraceError(f"{flag} has an empty entry")
    return parts
