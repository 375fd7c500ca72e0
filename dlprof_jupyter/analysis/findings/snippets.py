"""The code of findings. What runs when pasted changes only speed; all else is commented out.

It binds no name that a user may have, so not `dl` either. A name from a profile is checked.
"""

import ast
import re
import textwrap
from collections.abc import Sequence

from dlprof_jupyter.analysis.findings.prepared_profile import PreparedProfile

_WIDTH = 88
_EXPRESSION = re.compile(
    r"[^\W\d]\w*(\.get_submodule\('[\w -]+'\)|\.\w+|\[(-?\d+|'[\w ./-]*')\])*",
)
_CHANGE_MORE_THAN_SPEED = ("bf16", "int8", "cut_backward")
NO_SECOND_DERIVATIVES = "Compiled code has no second derivatives, as in a gradient penalty."


def comment(text: str) -> str:
    return "\n".join(f"# {line}" for line in textwrap.wrap(text, _WIDTH, break_on_hyphens=False))


def by_hand(text: str, code: str = "") -> str:
    """Comments alone: what to edit and what that changes, then any code to start from."""
    lines = "\n".join(f"# {line}".rstrip() for line in code.splitlines())
    return f"{comment(text)}\n\n{lines}".rstrip()


def checked(expression: str | None) -> str | None:
    """None unless it is a variable, with or without attributes and indices."""
    if not (expression and _EXPRESSION.fullmatch(expression)):
        return None
    try:
        ast.parse(expression, mode="eval")
    except SyntaxError:
        return None
    return expression


def model_of(run: PreparedProfile, path: str | None = None) -> str | None:
    """The outermost module around this one, or else the one that takes the most time."""
    return checked(run.setup.models.get(_outermost(run, path)))


def module_at(run: PreparedProfile, path: str) -> str:
    """For code that is commented out, where `model` may stand for the user's."""
    # A module that is no attribute of its caller, as in `<ReLU>`, cannot be reached.
    inner = re.split(r"\.?<", path.removeprefix(_outermost(run, path)))[0].lstrip(".")
    model = model_of(run, path) or "model"
    return f"{model}.get_submodule({inner!r})" if inner else model


def optimizers_of(run: PreparedProfile, kind: str | None = None) -> list[str | None]:
    """With None for each one that a cell cannot reach."""
    fitting = [one for one in run.setup.optimizers if kind in (None, one.type)]
    return list(dict.fromkeys(checked(one.expression) for one in fitting)) or [None]


def remedy_call(remedy: str, **objects: str) -> str:
    return f"import dlprof_jupyter\n\n{_assignment(f'undo_{remedy}', remedy, **objects)}"


def model_remedy(run: PreparedProfile, remedy: str, path: str | None, changes: str = "") -> str:
    """Applies the remedy to the model. One that `changes` more than speed is left to the user."""
    model = model_of(run, path)
    code = remedy_call(remedy, model=model or "model")
    if model is None:
        where = "No variable is known to hold your model, so put this where it is made."
        return by_hand(f"{changes} {where} `model` stands for it.".strip(), code)
    return by_hand(f"{changes} To accept that, uncomment:", code) if changes else code


def optimizer_remedy(optimizers: Sequence[str], remedy: str) -> str:
    lines = [
        _assignment(f"undo_{remedy}_{n}" if n > 1 else f"undo_{remedy}", remedy, optimizer=one)
        for n, one in enumerate(optimizers, 1)
    ]
    return "\n".join(["import dlprof_jupyter\n", *lines])


def compiling(run: PreparedProfile, path: str | None) -> str:
    changes = f"The first call of each shape takes seconds or more. {NO_SECOND_DERIVATIVES}"
    if run.profile.modules.empty:
        return by_hand(f"Put @torch.compile above the function that does this work. {changes}")
    return model_remedy(run, "compile", path, changes)


def setting_threads(count: int) -> str:
    return f"import torch\n\ntorch.set_num_threads({count})"


def trial_line(run: PreparedProfile, remedy: str) -> str:
    needs_consent = remedy in _CHANGE_MORE_THAN_SPEED or (remedy == "compile" and run.trains)
    return f"%%dlopt --only {remedy}" + (f" --allow {remedy}" if needs_consent else "")


def _assignment(variable: str, remedy: str, **objects: str) -> str:
    arguments = [f"{role}={name}" for role, name in objects.items()]
    return f"{variable} = dlprof_jupyter.apply_remedies({', '.join([*arguments, remedy])}=True)"


def _outermost(run: PreparedProfile, path: str | None) -> str:
    modules = run.profile.modules
    roots = modules[modules["parent"].isna() & modules["path"].notna()]
    costliest_first = roots.sort_values("forward_ms", ascending=False, kind="stable")["path"]
    around = (str(one) for one in costliest_first if not path or f"{path}.".startswith(f"{one}."))
    return next(around, (path or "").partition(".")[0])
