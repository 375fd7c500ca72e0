"""The winning remedies as source code."""

import sys
import textwrap
from typing import Any

from dlprof_jupyter.optimization.catalogue import REMEDIES, Plan
from dlprof_jupyter.optimization.subject import Subject

_WIDTH = 96


def code_for(subject: Subject, plan: Plan) -> str:
    if not plan:
        return "# No remedy was kept.\n"
    given = ((role, value) for role, value in subject._asdict().items() if value is not None)
    lines = [", ".join(_variable(role, value) for role, value in given) + ","]
    for name in (name for name in REMEDIES if name in plan):
        summary = REMEDIES[name].summary
        lines += [f"# {summary[0].upper()}{summary[1:]}.", *_argument(name, plan[name])]
    body = textwrap.indent("\n".join(lines), "    ")
    return f"import dlprof_jupyter as dl\n\nundo = dl.apply_remedies(\n{body}\n)\n"


def _variable(role: str, value: Any) -> str:
    """The notebook's own name for it, if it has one."""
    space = vars(sys.modules["__main__"]).items()
    names = [n for n, one in space if one is value and n.isidentifier() and n[0] != "_"]
    return role if role in names or not names else names[0]


def _argument(name: str, settings: Any) -> list[str]:
    if len(whole := f"{name}={settings!r},") <= _WIDTH:
        return [whole]
    if isinstance(settings, dict):
        opening, closing = "{}"
        items = [f"{key!r}: {value!r}," for key, value in settings.items()]
    else:
        opening, closing = "[]"
        items = [f"{item!r}," for item in settings]
    lines = [f"    {items[0]}"]
    for item in items[1:]:
        if len(lines[-1]) + len(item) < _WIDTH:
            lines[-1] += f" {item}"
        else:
            lines.append(f"    {item}")
    return [f"{name}={opening}", *lines, f"{closing},"]
