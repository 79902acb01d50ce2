"""Which templates can take a workload on a device, and whether a stored schedule may be run."""

from tuner.backends import backend
from tuner.backends.device import Device
from tuner.definitions import Template
from tuner.space import Candidate
from tuner.workloads import registry
from tuner.workloads.workload import Workload


def templates_for_dtype(workload: Workload, device_kind: str) -> list[Template]:
    """A template that lists no dtypes takes any."""
    return [
        template
        for template in registry.templates(workload.operator).values()
        if template.device_kind == device_kind and (not template.dtypes or workload["dtype"] in template.dtypes)
    ]


def _why_declined(template: Template, workload: Workload, device: Device) -> str | None:
    if lacking := [name for name in workload.extensions if name not in template.extensions]:
        return f"{template.name} does not implement {', '.join(lacking)}"
    return template.implementation().declines(workload, device)


def usable_templates(workload: Workload, device: Device) -> list[Template]:
    templates = templates_for_dtype(workload, device.kind)
    return [template for template in templates if not _why_declined(template, workload, device)]


def why_no_template(workload: Workload, device: Device) -> str:
    templates = templates_for_dtype(workload, device.kind)
    if not templates:
        others = registry.templates(workload.operator).values()
        dtypes = sorted({dtype for other in others if other.device_kind == device.kind for dtype in other.dtypes})
        return f"no {device.kind} template takes {workload['dtype']} (they take {', '.join(dtypes) or 'nothing'})"
    reasons = (_why_declined(template, workload, device) or "no legal schedule" for template in templates)
    return "no template takes it: " + "; ".join(dict.fromkeys(reasons))


def races_inductor(workload: Workload, device: Device) -> bool:
    """Whether Inductor's kernel is a baseline, and so what a site must match where it has no kernel of ours.

    For frozen weights on a CPU, Inductor calls the same library kernels as the problem's own baselines do.
    """
    problem = workload.operator.problem()
    if backend(device.kind).USES_HOST_CORES:
        return problem.gains_from_inductor(workload) and not workload.values.get("frozen")
    return problem.gains_from_inductor(workload) or bool(problem.inductor_options(workload))


def template_allowing(
    workload: Workload, candidate: Candidate, device: Device, heuristics: bool = True
) -> Template | None:
    """The gate between stored data and compiler flags: the candidate's template, if its space holds the schedule."""
    for template in usable_templates(workload, device):
        if template.name == candidate.template:
            space = template.implementation().space(workload, device)
            return (
                template if (space if heuristics else space.without_heuristics()).allows(candidate.schedule) else None
            )
    return None
