"""A record's kernel as one file that compiles anywhere."""

import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import PurePath

from tuner.backends import backend
from tuner.backends.cuda.triton_source import Runtime, parameter
from tuner.backends.device import Device
from tuner.database.records import state_of
from tuner.errors import BadInputError
from tuner.report.findings import finding_of, is_installed
from tuner.report.searches import Search
from tuner.source import Source
from tuner.space import schedule_text
from tuner.workloads.applicability import template_allowing
from tuner.workloads.workload import parse_workload

_INCLUDE = re.compile(r'\s*#\s*include\s+"([^"]+)"')
_ONCE = re.compile(r"\s*#\s*pragma\s+once")
_IF, _ENDIF = re.compile(r"\s*#\s*if"), re.compile(r"\s*#\s*endif")


def _inlined(name: str, files: Mapping[str, str], read: set[str]) -> list[str]:
    """`read` holds the once-only headers that the preprocessor is sure to have read by this point."""
    lines: list[str] = []
    depth, guard = 0, ""
    for line in files[name].splitlines():
        depth += bool(_IF.match(line)) - bool(_ENDIF.match(line))
        if _ONCE.match(line):
            read.add(name)
            guard = "INLINED_" + re.sub(r"\W", "_", name).upper()
        elif (include := _INCLUDE.match(line)) and (header := include[1]) in files:
            if header not in read:
                # A header under an #if may be skipped, so it has to be there again for whoever asks next.
                body = _inlined(header, files, set(read) if depth else read)
                lines += [f"// ---- {header}", *body, f"// ---- end of {header}"]
        else:
            lines.append(line)
    return [f"#ifndef {guard}", f"#define {guard}", *lines, "#endif"] if guard else lines


def _commented(comments: Sequence[str], mark: str) -> list[str]:
    return [f"{mark} " + " ".join(comment.splitlines()).rstrip("\\") for comment in comments]


def _compile_command(source: Source, output: str, extra: Sequence[str]) -> str:
    file = f"kernel{PurePath(source.files[0][0]).suffix}"
    compiler, *arguments = backend(source.device_kind).compile_command(source, file, output)
    return shlex.join([compiler, *extra, *arguments])


def _triton_file(sources: Sequence[Source], comments: Sequence[str]) -> str:
    """Triton compiles a kernel when it is called, so the file ends with what each launch gives it."""
    remark = (
        "Each launch names its kernel, Triton's options and the kernel's constants. An argument that is given at",
        "run time has its type in Triton's notation, such as *bf16:16. An argument that is left out is None.",
    )
    lines = [*_commented(comments, "#"), *dict.fromkeys(source.files[0][1] for source in sources), ""]
    lines += [*_commented(remark, "#"), "LAUNCHES = ["]
    for source in sources:
        values = {name: parameter(dict(source.defines), name) for name, _ in source.defines}
        written = (f"        {name!r}: {(repr(v) if isinstance(v, Runtime) else v)!r}," for name, v in values.items())
        lines += ["    {", *written, "    },"]
    return "\n".join([*lines, "]"])


def one_file(sources: Sequence[Source], comments: Sequence[str]) -> str:
    """Where a template builds several binaries, the define PART chooses one."""
    if sources[0].is_triton:
        return _triton_file(sources, comments)
    several = len(sources) > 1
    commands, lines = [], []
    for part, source in enumerate(sources, 1):
        output, extra = (f"kernel{part}", [f"-DPART={part}"]) if several else ("kernel", [])
        commands.append("  " + _compile_command(source, output, extra))
        body = [f"#define {name} {value}" for name, value in source.defines]
        body += ["", *_inlined(source.files[0][0], dict(source.files), set())]
        lines += ["", f"#if PART == {part}", *body, "#endif"] if several else ["", *body]
    return "\n".join([*_commented([*comments, "Compile with:", *commands], "//"), *lines])


def winning_source(search: Search, device: Device | None) -> str:
    """Where the baseline won, the source is that of the kernel that came closest."""
    race, finding = search.race, finding_of(search, device)
    if race is None or state_of(race) == "stale":
        raise BadInputError(finding.headline + (f" Run `{finding.command}`." if finding.command else ""))
    schedule = schedule_text(race.schedule)
    if not is_installed(race.workload):
        raise BadInputError(f"the source of an own kernel is in its own program; its best schedule is {schedule}")
    if device is None:
        raise BadInputError(f"the database does not describe the device {race.device}")
    workload = parse_workload(race.workload)
    template = template_allowing(workload, race.candidate, device)
    if template is None:
        raise BadInputError(f"the stored schedule {schedule} is not in the space of {race.template}")
    comments = [f"{workload} on {device.key}", finding.headline, f"Schedule: {schedule}"]
    if launch_code := [path.name for path in template.source_files if path.suffix == ".py"]:
        comments.append(f"Sizes are run-time arguments. The launch code is in {', '.join(launch_code)}.")
    return one_file(template.implementation().sources(workload, race.schedule, device), comments)
