"""The winning remedies as source code."""

import pprint
import textwrap
from collections.abc import Iterable, Mapping

from dlprof_jupyter.optimization.catalogue import REMEDIES
from dlprof_jupyter.optimization.outcomes import Plan
from dlprof_jupyter.optimization.subject import Subject

_WIDTH = 80


def code_for(plans: Iterable[tuple[Subject, Plan]], names: Mapping[int, str]) -> str:
    """`names` are the user's own for steps, models and optimizers, by their ids."""
    calls = [_call(subject, plan, names) for subject, plan in plans if plan]
    if not calls:
        return "# No remedy was kept.\n"
    variables = ["undo"] if len(calls) == 1 else [f"undo_{n + 1}" for n in range(len(calls))]
    lines = (f"{variable} = {call}\n" for variable, call in zip(variables, calls, strict=True))
    return "import dlprof_jupyter as dl\n\n" + "".join(lines)


def _call(subject: Subject, plan: Plan, names: Mapping[int, str]) -> str:
    lines = [f"model={names.get(id(subject.model), 'model')},"]
    if subject.optimizer is not None and id(subject.optimizer) in names:
        lines.append(f"optimizer={names[id(subject.optimizer)]},")
    if id(subject.step) in names and any(REMEDIES[name].looks_into_step for name in plan):
        lines.insert(0, f"step={names[id(subject.step)]},")
    for name, remedy in (one for one in REMEDIES.items() if one[0] in plan):
        settings = remedy.in_code(subject, plan[name])
        written = pprint.pformat(settings, width=_WIDTH, compact=True, sort_dicts=False)
        aligned = textwrap.indent(written, " " * (len(name) + 1)).lstrip()
        lines += [f"# {remedy.summary}", f"{name}={aligned},"]
    body = textwrap.indent("\n".join(lines), "    ")
    return f"dl.apply_remedies(\n{body}\n)"
