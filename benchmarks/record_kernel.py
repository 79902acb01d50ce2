"""A record's own kernel, also where torch won its race and a served call would not run it."""

from tuner.backends import cache
from tuner.backends.device import Device
from tuner.database.rows import Race
from tuner.definitions import Arguments, Call
from tuner.workloads.applicability import template_allowing
from tuner.workloads.workload import parse_workload


def bind_record(race: Race, device: Device, arguments: Arguments) -> Call:
    workload = parse_workload(race.workload)
    template = template_allowing(workload, race.candidate, device)
    if template is None:
        raise SystemExit(f"the record of {race.workload} is stale")
    implementation, request = template.implementation(), (workload, race.schedule, device)
    modules = [cache.load(cache.build(source)) for source in implementation.sources(*request)]
    return implementation.bind(modules, *request, arguments)
