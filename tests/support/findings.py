"""Profiles with chosen times, and a way to look at one finding."""

import math
import re

from dlprof_jupyter.api.profile import Profile
from dlprof_jupyter.profiles.facts import Environment, Stats
from dlprof_jupyter.profiles.tables import from_rows

MACHINE = {
    "system": "Linux x86_64",
    "isa": "Intel AVX2",
    "logical_cores": 8,
    "physical_cores": 8,
    "usable_cores": 8,
    "intra_threads": 8,
}


def op(name, ms, calls=10, phase="forward", shapes="[[512, 512], [512, 512]]", **others):
    row = {"name": name, "self_ms": ms, "total_ms": ms, "calls": calls, "phase": phase}
    return {"kind": "op", "dtypes": "float, float", "shapes": shapes, "bytes": 1e6, **row, **others}


def primitive(kind, ms, implementation="jit:avx2", calls=10, **others):
    row = {"kind": kind, "total_ms": ms, "implementation": implementation, "calls": calls}
    return {"library": "onednn", "direction": "forward", "problem": "mb8", **row, **others}


def line(code, ms, number=3, phase="other", **others):
    place = {"file": "In [2]", "line": number, "code": code}
    outer = {f"outer_{name}": value for name, value in place.items()}
    row = {"function": "<module>", "phase": phase, "total_ms": ms, "samples": int(ms // 20)}
    return {**place, **outer, **row, **others}


def planted(ops=None, machine=(), phases=None, stats=(), source="run", **tables):
    """One second in ten equal steps; by default, of large matrix products on all cores."""
    ops = [op("aten::mm", 900, flops=1e10)] if ops is None else ops
    steps = [
        {"step": n, "start_ms": 100 * n, "total_ms": 100, "warmup": n == 0, "kind": "train"}
        for n in range(10)
    ]
    phases = [{"phase": name, "total_ms": ms} for name, ms in (phases or {"forward": 1000}).items()]
    rows = {"ops": ops, "phases": phases, "steps": steps, **tables}
    return Profile(
        name="planted",
        source=source,
        wall_ms=1000,
        stats=Stats(**{"cpu_ms": 7500, **dict(stats)}),
        environment=Environment(**{**MACHINE, **dict(machine)}),
        **{name: from_rows(name, table) for name, table in rows.items()},
    )


def finding(profile, id):
    """The finding with this id, or None. Every finding is checked for its form on the way."""
    found = profile.findings
    for one in found:
        compile(one.code, one.id, "exec")
        assert one.title and one.evidence and "nan" not in one.evidence.split()
        assert math.isnan(one.saving_ms) or (one.saving_ms > 0 and one.method)
    return next((one for one in found if one.id == id), None)


def pasted(found, **variables):
    exec(found.code, variables)
    return variables


def accepted(found, **variables):
    """Uncomments the code beneath the explanation, and runs it."""
    code = found.code.partition("\n\n")[2]
    assert code.startswith("#")
    exec(re.sub(r"(?m)^# ?", "", code), variables)
    return variables
