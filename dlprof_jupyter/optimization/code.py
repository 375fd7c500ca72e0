"""The winning remedies as source code."""

import pprint
import sys
import textwrap
from typing import Any

from dlprof_jupyter.optimization.catalogue import REMEDIES
from dlprof_jupyter.optimization.outcomes import Plan
from dlprof_jupyter.optimization.subject import Subject

_WIDTH = 80


def code_for(subject: Subject, plan: Plan) -> str:
    if not plan:
        return "# No remedy was kept.\n"
    given = ((role, value) for role, value in subject._asdict().items() if value is not None)
    lines = [", ".join(_variable(role, value) for role, value in given) + ","]
    for name in (name for name in REMEDIES if name in plan):
        settings = pprint.pformat(plan[name], width=_WIDTH, compact=True, sort_dicts=False)
        aligned = textwrap.indent(settings, " " * (len(name) + 1)).lstrip()
        lines += [f"# {REMEDIES[name].summary}", f"{name}={aligned},"]
    body = textwrap.indent("\n".join(lines), "    ")
    return f"import dlprof_jupyter as dl\n\nundo = dl.apply_remedies(\n{body}\n)\n"


def _variable(role: str, value: Any) -> str:
    """The notebook's own name for it, if it has one."""
    space = vars(sys.modules["__main__"]).items()
    names = [n for n, one in space if one is value and n.isidentifier() and n[0] != "_"]
    return role if role in names or not names else names[0]
