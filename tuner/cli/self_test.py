"""`tuner doctor --self-test`: builds, checks and times the default schedule of every template on this device."""

import faulthandler
import multiprocessing
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import cache
from typing import NamedTuple

import torch

from tuner.backends import Timer, hardware
from tuner.backends.cache import build, load
from tuner.backends.device import Device
from tuner.checking.check import Check
from tuner.definitions import Template, prepared
from tuner.inputs import read_inputs
from tuner.measuring.preparing import preparing
from tuner.measuring.statistics import stable_median
from tuner.workers.locks import device_lock
from tuner.workloads import registry
from tuner.workloads.applicability import usable_templates
from tuner.workloads.workload import Workload, parse_workload

_LIMIT_S = 120  # for one template, which includes its build


class Outcome(NamedTuple):
    template: str
    status: str  # as in the rest of the doctor's findings
    detail: str


def cases(device: Device) -> dict[Template, Workload | None]:
    """Each template for this kind of device, with the first workload of the self-test suite that it takes."""
    operators = registry.operators().values()
    templates = (template for operator in operators for template in registry.templates(operator).values())
    found: dict[Template, Workload | None] = {one: None for one in templates if one.device_kind == device.kind}
    for request in read_inputs(["suite:self-test"], device.kind).requests:
        for template in usable_templates(request.workload, device):
            found[template] = found[template] or request.workload
    return found


@cache
def _timer(device: Device) -> Timer:
    return hardware(device.kind).timer(device)


def _measure(template: Template, workload: Workload, timer: Timer) -> tuple[str, str]:
    implementation, problem, device = template.implementation(), workload.operator.problem(), timer.device
    schedule = implementation.space(workload, device).default()
    if schedule is None:
        return "problem", f"{workload}: no legal schedule"
    subject = f"{workload} with {','.join(f'{name}={value}' for name, value in schedule.items())}"
    try:
        modules = [load(build(source)) for source in implementation.sources(workload, schedule, device)]
        check = Check(problem, problem.make_arguments(workload, torch.Generator(timer.torch_device).manual_seed(0)))
        call = implementation.bind(modules, workload, schedule, device, check.arguments)
        if call is None:
            return "problem", f"{subject}: the template refuses the workload's own strides"
        if fault := check.fault(preparing(call)):
            return "problem", f"{subject}: {fault}"
        time_us = stable_median(timer.sampler(call, [prepared(call, check.arguments)]), timer.trial_budget_s)
    except Exception as error:
        return "problem", f"{subject}: {type(error).__name__}: {error}"
    return "ok", f"{time_us:.1f} µs for {workload}"


@torch.no_grad()
def _run_in_child(template_name: str, workload_text: str, device: Device) -> tuple[str, str]:
    workload, timer = parse_workload(workload_text), _timer(device)
    with device_lock(timer.lock_name), workload.operator.problem().torch_settings(workload):
        faulthandler.dump_traceback_later(_LIMIT_S, exit=True)
        try:
            return _measure(registry.templates(workload.operator)[template_name], workload, timer)
        finally:
            faulthandler.cancel_dump_traceback_later()


def _start_child() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer=faulthandler.enable)


def self_test(device: Device) -> Iterator[Outcome]:
    """Kernels run in a child process, which is replaced after a failure, since a fault can spoil all later launches."""
    child = _start_child()
    try:
        for template, workload in cases(device).items():
            name = template.name if template.operator in template.name else f"{template.name} ({template.operator})"
            if workload is None:
                yield Outcome(name, "absent", "takes none of the self-test's workloads on this device")
                continue
            try:
                status, detail = child.submit(_run_in_child, template.name, workload.text, device).result()
            except BrokenProcessPool:
                status, detail = "problem", f"{workload}: crashed, or hung for {_LIMIT_S} s; its traceback is above"
            if status == "problem":
                child.shutdown()
                child = _start_child()
            yield Outcome(name, status, detail)
    finally:
        child.shutdown()
