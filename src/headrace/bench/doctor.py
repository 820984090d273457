"""Examines this machine for what would stop Headrace or slow it down, and says what to do about each."""

import mmap
import os
import platform
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
import pynvml
import torch

from headrace.bench.throughput import cpu_name
from headrace.calibration.rates import time_calls
from headrace.errors import HeadraceError
from headrace.kernels.backend import find_device, open_backend
from headrace.kernels.compatibility import check_toolchain
from headrace.offload.budgets import free_ram, nvml_handle
from headrace.offload.pinning import Pinner, anonymous_memory, transfer_buffer
from headrace.offload.staging import measure_drive
from headrace.platforms.cpu import available_ram, usable_cores
from headrace.platforms.cuda import PinError, is_wsl
from headrace.platforms.files import File
from headrace.sizes import GIB, MIB, format_rate, format_size
from headrace.version import build_info

LANE_RATES = {1: 0.25e9, 2: 0.5e9, 3: 0.985e9, 4: 1.969e9, 5: 3.938e9, 6: 7.563e9}  # by PCIe generation
SOUND_LINK = 0.6  # of its nominal rate; copies reach about 0.8
PIN_TRIAL, PIN_REGION = 8 * GIB, 256 * MIB
SLOW_DRIVE = 1e9  # bytes a second: above SATA, and below any NVMe drive
TIMED_BYTES = 256 * MIB  # a smaller file is read too soon to time the drive
LITTLE_DISK = 20 * GIB  # about a 30B model
_REMOTE_FILE_SYSTEMS = ("9p", "drvfs", "virtiofs", "nfs", "cifs", "smb", "fuse")


class Finding(NamedTuple):
    subject: str
    facts: str
    remedy: str | None = None  # if it holds Headrace back
    fatal: bool = False  # no model would load


def examine(device_name: str, models: Path) -> Iterator[Finding]:
    """`models` is a model's file, or the folder that models are kept in."""
    yield from (_software(), _system(), _cpu(), _ram(), _attempt("Disk", partial(_disk, models)))
    yield _driver()
    try:
        device = find_device(device_name)
    except HeadraceError as error:
        yield Finding("GPU", "not usable", str(error), fatal=True)
        yield _toolchain()
        return
    if device.type == "cpu":
        remedy = "Models run on the CPU alone. With an NVIDIA GPU, `nvidia-smi` must list it"
        yield Finding("GPU", "none in use", None if device_name == "cpu" else remedy)
    else:
        for subject, check in (("GPU", _gpu), ("PCIe", _link), ("Pinning", _pinning)):
            yield _attempt(subject, partial(check, device))
    yield _attempt("Compiler", partial(_compiler, device))


def _attempt(subject: str, check: Callable[[], Finding]) -> Finding:
    """The report is most needed on a machine where something breaks, so it goes on."""
    try:
        return check()
    except Exception as error:
        reason = str(error) if isinstance(error, HeadraceError) else f"{type(error).__name__}: {error}"
        return Finding(subject, "the check failed", " ".join(reason.split()), fatal=True)


def _software() -> Finding:
    versions = [build_info(), f"Python {platform.python_version()}", f"torch {torch.__version__}"]
    for package in ("triton", "llvmlite"):
        with suppress(metadata.PackageNotFoundError):
            versions.append(f"{package} {metadata.version(package)}")
    return Finding("Software", ", ".join(versions))


def _system() -> Finding:
    name = platform.system()
    with suppress(OSError):
        name = platform.freedesktop_os_release()["PRETTY_NAME"]
    return Finding("System", f"{name}{' under WSL2' * is_wsl()}, kernel {platform.release()}")


def _cpu() -> Finding:
    cores, usable = psutil.cpu_count(logical=False) or 1, usable_cores()
    facts = f"{cpu_name()}, {torch.backends.cpu.get_cpu_capability()}, {usable} of {cores} cores usable"
    remedy = "CPU experts and staging need cores: raise the container's CPU limit, or widen the affinity"
    return Finding("CPU", facts, remedy if 2 * usable <= cores else None)


def _ram() -> Finding:
    total, available = psutil.virtual_memory().total, available_ram()
    facts = f"{format_size(available)} available of {format_size(total)}"
    if is_wsl():
        facts += " (WSL2 gets half of the machine's, unless .wslconfig sets memory=)"
    remedy = (
        "Experts that RAM cannot hold are read from disk: stop other programs, or raise the cgroup's limit"
    )
    return Finding("RAM", facts, remedy if 2 * available < total else None)


def _disk(models: Path) -> Finding:
    place = next(path for path in (models.resolve(), *models.resolve().parents) if path.exists())
    mounts = [mount for mount in psutil.disk_partitions(all=True) if place.is_relative_to(mount.mountpoint)]
    kind = max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype if mounts else "unknown"
    free, remedies = shutil.disk_usage(place).free, []
    facts = f"{models} on {kind}, {format_size(free)} free"
    if kind.startswith(_REMOTE_FILE_SYSTEMS):
        where = (
            "in WSL2's own file system, not under /mnt" if is_wsl() else "on a local drive, in ext4 or XFS"
        )
        remedies.append(f"Keep models {where}")
    if file := _largest_model(models):
        with ExitStack() as stack:
            direct = File(file, stack).is_direct
        rate = measure_drive(file)
        facts += f", reads {format_rate(rate)}{'' if direct else ' through the page cache'}"
        if rate < SLOW_DRIVE:
            remedies.append("An NVMe drive would speed up loading, and experts that RAM cannot hold")
    if free < LITTLE_DISK and not models.is_file():
        remedies.append("There is little room for downloads: free some, or point HF_HOME at another drive")
    return Finding("Disk", facts, ". ".join(remedies) or None)


def _largest_model(models: Path) -> Path | None:
    files = [models] if models.is_file() else [file for file in models.rglob("*.gguf") if file.is_file()]
    largest = max(files, key=lambda file: file.stat().st_size, default=None)
    return largest if largest and largest.stat().st_size >= TIMED_BYTES else None


def _driver() -> Finding:
    """If the driver is at fault, the GPU's finding has the remedy."""
    try:
        pynvml.nvmlInit()
        major, minor = divmod(pynvml.nvmlSystemGetCudaDriverVersion() // 10, 100)
        return Finding("Driver", f"{pynvml.nvmlSystemGetDriverVersion()}, for CUDA {major}.{minor}")
    except pynvml.NVMLError as error:
        return Finding("Driver", f"NVIDIA's does not answer ({error})")


def _gpu(device: torch.device) -> Finding:
    gpu, (free, total) = torch.cuda.get_device_properties(device), torch.cuda.mem_get_info(device)
    facts = f"{gpu.name} (sm_{gpu.major}{gpu.minor}), {format_size(free)} free of {format_size(total)}"
    remedy = "Other programs hold memory that would cache experts; `nvidia-smi` lists them"
    return Finding("GPU", facts, remedy if total - free > max(2 * GIB, total // 8) else None)


def _link(device: torch.device) -> Finding:
    source = transfer_buffer(128 * MIB, dtype=torch.uint8, pinned=True)
    copy = partial(torch.empty_like(source, device=device).copy_, source, non_blocking=True)
    rate = source.nbytes / time_calls(copy, device, calls=8, rounds=4)

    def read(query: Callable[[Any], int]) -> int:
        try:
            return int(query(nvml_handle(device)))
        except pynvml.NVMLError:  # WSL2 and containers hide some
            return 0

    # An idle link drops to its lowest speed, so these are read straight after the copies.
    now = read(pynvml.nvmlDeviceGetCurrPcieLinkGeneration), read(pynvml.nvmlDeviceGetCurrPcieLinkWidth)
    best = read(pynvml.nvmlDeviceGetGpuMaxPcieLinkGeneration), read(pynvml.nvmlDeviceGetMaxPcieLinkWidth)
    return _judge_link(rate, *now, *best)


def _judge_link(rate: float, generation: int, width: int, best_generation: int, best_width: int) -> Finding:
    """The best are the GPU's own. 0 is unknown."""
    facts, remedies = f"copies {format_rate(rate)}", []
    if generation and width:
        facts = f"{generation}.0 x{width}, {facts}"
    if 0 < width < best_width:
        remedies.append(
            f"The GPU reports up to x{best_width}: use the slot nearest the CPU, with no riser, and see in "
            "the board's manual whether an M.2 drive shares its lanes"
        )
    if 0 < generation < best_generation:
        remedies.append(
            f"The GPU can do {best_generation}.0: if the board and CPU can too, set the slot's speed to Auto "
            "in the BIOS"
        )
    if rate < SOUND_LINK * LANE_RATES.get(generation, 0) * width:
        remedies.append(
            "Copies are slow for this link: check that nothing else uses the GPU, and that the RAM runs at "
            "its rated speed on two channels or more"
        )
    return Finding("PCIe", facts, ". ".join(remedies) or None)


def _pinning(device: torch.device) -> Finding:
    """Pins a read-only file, as a load first tries to, and then as much RAM as is safe."""
    trial, pinned = min(PIN_TRIAL, free_ram() // 2) // PIN_REGION * PIN_REGION, 0
    with tempfile.TemporaryFile() as file, closing(Pinner(device)) as pinner:
        os.pwrite(file.fileno(), bytes(MIB), 0)
        try:
            pinner.pin(np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8))
            method = "a file's own pages"
        except PinError as error:
            method = f"a copy, since a file cannot be pinned ({error})"
        with suppress(PinError):
            while pinned < trial:
                pinner.pin(anonymous_memory(PIN_REGION))
                pinned += PIN_REGION
    facts = f"{method}; {format_size(pinned)} granted of {format_size(trial)} tried"
    cure = (
        "Try `wsl --update`, or native Linux" if is_wsl() else "Raise any container's limit on locked memory"
    )
    remedy = f"CPU threads will stage the experts beyond that, which is slower on a busy machine. {cure}"
    return Finding("Pinning", facts, remedy if pinned < trial else None)


def _compiler(device: torch.device) -> Finding:
    found = _toolchain()
    if device.type == "cpu":
        return Finding("Compiler", f"{found.facts}; only a GPU needs one")
    if found.fatal:
        return found
    products = "int8" if open_backend(str(device), "auto").int8_gemm else "fp16"
    return Finding(
        "Compiler", f"{found.facts}; Triton's kernels run, and prefill will multiply in {products}"
    )


def _toolchain() -> Finding:
    name = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang") or "none"
    try:
        check_toolchain()
    except HeadraceError as error:
        return Finding("Compiler", name, str(error), fatal=True)
    return Finding("Compiler", name)
