"""Describes this machine's devices to the planner."""

from headrace.calibration.probe import has_profile, quick_estimate, this_machine
from headrace.calibration.rates import cpu_rates_of
from headrace.config import OffloadConfig
from headrace.kernels.backend import Backend
from headrace.offload.budgets import budgets, ram_budget
from headrace.planner.datasheets import DEFAULT_DISK_RATE
from headrace.planner.split_costs import Device


def describe(name: str, backend: Backend, offload: OffloadConfig) -> Device:
    """A GPU without a profile has its link timed, and the rest estimated: a probe would take a minute."""
    with backend.current():
        if (device := backend.device).type == "cuda" and not has_profile(device):
            machine = quick_estimate(device).with_rates(**cpu_rates_of(offload.threads))
        else:
            machine = this_machine(device)
        limits = budgets(device, offload.vram, offload.ram, 0)
    disk = min(DEFAULT_DISK_RATE, offload.disk_limit or DEFAULT_DISK_RATE) * (1 + len(offload.mirrors))
    machine = machine.with_rates(disk=disk).limited(offload.link_limit)
    machine = machine.with_cpu_rates(None) if offload.cpu_share == 0 else machine
    return Device(name, machine, limits, ram_budget(device, offload.ram).weights)
