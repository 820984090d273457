"""All of `load`'s options, validated. This module does not import PyTorch."""

import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

from headrace.errors import HeadraceError
from headrace.sizes import parse_rate, parse_size

MAX_CONTEXT = 1 << 30  # KV entries are indexed in 32 bits
MAX_SLOTS = 32  # a decode step of them all is still a short pass
AUTO_SLOTS, DEFAULT_SLOTS = -1, (4, 2, 1)  # the first that the memory allows
DEFAULT_CONTEXTS = (32768, 16384, 8192, 4096)  # the memory is divided for the first that takes one pass
MAX_THREADS = 1024
MAX_IMAGE_TOKENS = 16384
MAX_DRAFT_TOKENS = 7  # with the token before them, as many as the batch-invariant GEMV takes
MIN_CHUNK_LENGTH = 3  # for perplexity: the shortest that has a token to score
CACHE_TYPES, PIN_MODES = ("f16", "q8_0", "q4_0"), ("auto", "copy")
SPLIT_MODES, MAX_DEVICES, WORKER_PORT = ("auto", "none", "layer", "expert"), 16, 50052
NGRAM, MTP, DRAFT_MODEL = "ngram-simple", "draft-mtp", "draft-simple"

Pooling = Literal["none", "mean", "cls", "last", "rank"]
POOLINGS: tuple[Pooling, ...] = get_args(Pooling)  # a file's `pooling_type` is an index into these


@dataclass(frozen=True)
class SpeculativeConfig:
    """Speculative decoding, in llama.cpp's terms. By default there is none."""

    ngram: bool = False
    mtp: bool = False
    max_drafts: int = 0  # the most draft tokens that one decode step verifies for a sequence
    explicit: bool = False  # it was asked for by name, so it may take memory that the experts could use
    draft_path: Path | None = None  # of a draft model or an MTP head, whichever of those is allowed
    draft_model: bool = False

    @classmethod
    def parse(cls, types: str, max_drafts: int, path: str | os.PathLike[str] | None) -> "SpeculativeConfig":
        names = {name.strip() for name in str(types).split(",")}
        if names not in ({"auto"}, {"none"}) and not names <= {NGRAM, MTP, DRAFT_MODEL}:
            known = f"auto, none, or any of {NGRAM},{MTP},{DRAFT_MODEL}"
            raise HeadraceError(f"--spec-type {types!r} is not implemented; use {known}")
        if not (isinstance(max_drafts, int) and max_drafts >= 0):
            raise HeadraceError(f"--spec-draft-n-max must be a whole number from 0 up, not {max_drafts!r}")
        if path is not None and not names & {"auto", MTP, DRAFT_MODEL}:
            raise HeadraceError(f"-md is of no use with --spec-type {types}; add {DRAFT_MODEL} or {MTP}")
        if path is None and DRAFT_MODEL in names:
            raise HeadraceError(f"--spec-type {DRAFT_MODEL} needs a draft model; give one with -md")
        if "none" in names or not max_drafts:
            return cls()
        return cls(
            ngram=bool(names & {"auto", NGRAM}),
            mtp=bool(names & {"auto", MTP}),
            max_drafts=min(max_drafts, MAX_DRAFT_TOKENS),
            explicit="auto" not in names or path is not None,
            draft_path=None if path is None else Path(path),
            draft_model=bool(names & {"auto", DRAFT_MODEL}),
        )


@dataclass(frozen=True)
class ModelConfig:
    """What a model's layers are built for."""

    context: int | None = None  # if the user chose one
    cache_type_k: str = "f16"
    cache_type_v: str = "f16"
    slots: int = 1  # sequences that may be in forward passes at once
    experts_used: int | None = None  # by each token, if fewer than the model was trained with
    speculation: SpeculativeConfig = field(default_factory=SpeculativeConfig)

    def __post_init__(self) -> None:
        _check_count(self.context, 0, MAX_CONTEXT, "the context must be from {} to {} tokens")
        if self.slots != AUTO_SLOTS:
            _check_count(self.slots or 0, 1, MAX_SLOTS, "there must be from {} to {} slots")
        _check_count(self.experts_used, 1, MAX_CONTEXT, "a token must use {} expert or more")


@dataclass(frozen=True)
class OffloadConfig:
    """Where experts may live, and how they move. Sizes are in bytes, and rates in bytes a second."""

    vram: int | None = None
    ram: int | None = None
    pin: str = "auto"
    pin_limit: int | None = None
    mirrors: tuple[Path, ...] = ()  # folders that hold copies of the model's files
    link_limit: int | None = None
    disk_limit: int | None = None  # for each drive
    cpu_share: float | None = None  # of missed experts; by default what the measured rates favor
    threads: int | None = None

    def __post_init__(self) -> None:
        share = self.cpu_share
        if share is not None and not (isinstance(share, int | float) and 0 <= share <= 1):
            raise HeadraceError(f"the CPU's share must be from 0 to 1, not {share!r}")
        if self.pin not in PIN_MODES:
            raise HeadraceError(f"unknown way to pin {self.pin!r}; use {' or '.join(PIN_MODES)}")
        _check_count(self.threads, 1, MAX_THREADS, "there must be from {} to {} threads")

    def has_cpu_experts(self, on_gpu: bool) -> bool:
        """The CPU device has no transfers to avoid, so it has CPU experts only if they are given a share."""
        return on_gpu if self.cpu_share is None else self.cpu_share > 0


@dataclass(frozen=True)
class VisionConfig:
    mmproj: Path | bool = True  # True: the one that lies beside the model, if any
    min_tokens: int | None = None  # of an image; by default the projector's own
    max_tokens: int | None = None

    def __post_init__(self) -> None:
        for count in (self.min_tokens, self.max_tokens):
            _check_count(count, 1, MAX_IMAGE_TOKENS, "an image must have from {} to {} tokens")
        if self.min_tokens and self.max_tokens and self.min_tokens > self.max_tokens:
            raise HeadraceError("--image-min-tokens is more than --image-max-tokens")


class Address(NamedTuple):
    host: str
    port: int

    @staticmethod
    def parse(text: str) -> "Address":
        match = re.fullmatch(r"(?:([\w.-]{1,253})|\[([0-9a-fA-F:.]+)\])(?::([0-9]{1,5}))?", text, re.ASCII)
        labels = match[1].removesuffix(".").split(".") if match and match[1] else []
        if (
            not match
            or not all(0 < len(label) < 64 for label in labels)
            or not 0 < (port := int(match[3] or WORKER_PORT)) < 1 << 16
        ):
            raise HeadraceError(f"--rpc {text!r} is not an address like 192.168.1.20:{WORKER_PORT}")
        return Address(match[1] or match[2], port)

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class DeviceConfig(NamedTuple):
    name: str
    vram: int | None
    link_limit: int | None


@dataclass(frozen=True)
class SplitConfig:
    """The devices beyond the first, and how the model is divided among all."""

    devices: tuple[DeviceConfig, ...] = ()
    workers: tuple[Address, ...] = ()
    mode: str = "auto"
    proportions: tuple[float, ...] = ()  # for the first device, the `devices` and the `workers`

    @classmethod
    def parse(cls, devices: Sequence[DeviceConfig], options: Mapping[str, Any]) -> "SplitConfig":
        """With one device, the mode and proportions are ignored, as in llama.cpp."""
        workers, mode = tuple(map(Address.parse, _listed(options["rpc"]))), options["split_mode"]
        if mode == "none" or (count := len(devices) + len(workers)) == 1:
            return cls()
        if mode not in SPLIT_MODES:
            raise HeadraceError(f"--split-mode {mode!r} is not implemented; use {', '.join(SPLIT_MODES)}")
        if count > MAX_DEVICES or len(set(workers)) < len(workers):
            raise HeadraceError(f"name at most {MAX_DEVICES} devices and workers, and each worker once")
        names = [own.name.replace("cuda:0", "cuda") for own in devices]
        if len(devices) > 1 and "auto" in names:
            raise HeadraceError("--device takes auto only by itself; name each GPU, as in cuda:0,cuda:1")
        if len(set(names)) < len(names) and any(own.vram is None for own in devices):
            raise HeadraceError("a device that is named twice needs --vram")
        given = _proportions(options["tensor_split"], count)  # llama.cpp lists its workers first
        return cls(tuple(devices[1:]), workers, mode, given[len(workers) :] + given[: len(workers)])


@dataclass(frozen=True)
class EngineConfig:
    device: str = "auto"  # the first
    products: str = "auto"
    model: ModelConfig = field(default_factory=ModelConfig)
    offload: OffloadConfig = field(default_factory=OffloadConfig)
    vision: VisionConfig = field(default_factory=VisionConfig)
    split: SplitConfig = field(default_factory=SplitConfig)

    @property
    def offloads(self) -> list[OffloadConfig]:
        """For each of this machine's devices."""
        further = self.split.devices
        return [
            self.offload,
            *(replace(self.offload, vram=own.vram, link_limit=own.link_limit) for own in further),
        ]

    @property
    def devices(self) -> list[str]:
        """This machine's, as they were given."""
        return [self.device, *(own.name for own in self.split.devices)]

    @property
    def device_names(self) -> list[str]:
        """Of this machine's. Those that are named twice get numbers."""
        names = self.devices
        return [f"{name} #{n}" if names.count(name) > 1 else name for n, name in enumerate(names, 1)]

    @classmethod
    def parse(cls, options: Mapping[str, Any]) -> "EngineConfig":
        """From the arguments of `headrace.load`, by name."""
        cache_types = options["cache_type_k"], options["cache_type_v"]
        for name in cache_types:
            if name not in CACHE_TYPES:
                raise HeadraceError(f"the cache type {name!r} is not implemented; use f16, q8_0 or q4_0")
        if options["deterministic"] and options["cpu_share"]:
            raise HeadraceError("--deterministic turns CPU experts off, so it cannot go with --cpu-share")
        drafts = SpeculativeConfig.parse(
            options["spec_type"], options["spec_draft_n_max"], options["spec_draft_model"]
        )
        model = ModelConfig(
            options["context"], *cache_types, options["slots"], options["experts_used"], drafts
        )

        names = _listed(options["device"]) or [""]
        vrams = _for_each(names, "--vram", options["vram"], parse_size)
        links = _for_each(names, "--link-limit", options["link_limit"], parse_rate)
        first, *_ = devices = list(map(DeviceConfig, names, vrams, links))
        parsers = {"ram": parse_size, "pin_limit": parse_size, "disk_limit": parse_rate}
        limits: Any = {
            name: parse(options[name]) for name, parse in parsers.items() if options[name] is not None
        }
        mirrors = options["mirrors"] or ()
        offload = OffloadConfig(
            vram=first.vram,
            link_limit=first.link_limit,
            pin=options["pin"],
            mirrors=tuple(map(Path, [mirrors] if isinstance(mirrors, str | os.PathLike) else mirrors)),
            cpu_share=0 if options["deterministic"] else options["cpu_share"],
            threads=options["threads"],
            **limits,
        )
        mmproj = options["mmproj"] if isinstance(options["mmproj"], bool) else Path(options["mmproj"])
        vision = VisionConfig(mmproj, options["image_min_tokens"], options["image_max_tokens"])
        return cls(
            first.name, options["products"], model, offload, vision, SplitConfig.parse(devices, options)
        )


def _listed(value: object) -> list[str]:
    """The entries of a list or tuple, or of a string with commas."""
    entries = value if isinstance(value, list | tuple) else str(value).split(",") if value is not None else ()
    return [str(entry).strip() for entry in entries]


def _for_each(devices: list[str], flag: str, value: object, parse: Callable[[str], int]) -> list[int | None]:
    """One value serves all the devices."""
    entries = _listed(value)
    if len(entries) not in (0, 1, len(devices)):
        raise HeadraceError(f"{flag} {value!r} has {len(entries)} values, and --device names {len(devices)}")
    values: list[int | None] = [parse(entry) for entry in entries] or [None]
    return values * (len(devices) // len(values))


def _proportions(value: object, count: int) -> tuple[float, ...]:
    entries = _listed(value.replace("/", ",") if isinstance(value, str) else value)
    with suppress(ValueError):
        given = tuple(map(float, entries))
        if not given or (len(given) == count and min(given) >= 0 and 0 < sum(given) < math.inf):
            return given
    raise HeadraceError(
        f"--tensor-split {value!r} must be {count} proportions, one for each worker and device"
    )


def _check_count(count: object, least: int, most: int, rule: str) -> None:
    if count is not None and not (isinstance(count, int) and least <= count <= most):
        raise HeadraceError(f"{rule.format(least, most)}, not {count!r}")
