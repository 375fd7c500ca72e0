"""The user's own objects as Python source. A name from a profile is checked or quoted."""

import keyword
import re

from dlprof_jupyter.analysis.findings.prepared_profile import PreparedProfile

_UNNAMED_OPTIMIZER = """\
# `optimizer` stands for yours. If a framework makes it, put this where that happens: in
# Lightning's configure_optimizers, or before Trainer(..., optimizers=(optimizer, None)).
"""
_STEPS_OPTIMIZER = "# `optimizer` is the one that `step` uses. If a framework hides it, make one.\n"
STEP_NOTE = "# `step` is a function that runs one step and returns its loss or output.\n"


def variable(name: str | None, otherwise: str) -> str:
    return name if name and name.isidentifier() and not keyword.iskeyword(name) else otherwise


def model_of(run: PreparedProfile, path: str | None = None) -> str:
    """The variable that holds this module, or else the model that takes the most time."""
    modules = run.profile.modules
    roots = modules[modules["parent"].isna() & modules["path"].notna()]
    if path is None and len(roots):
        path = str(roots["path"].iloc[int(roots["forward_ms"].fillna(0).to_numpy().argmax())])
    name = (path or "").partition(".")[0]
    # A model that no variable holds goes by the name of its class.
    return variable(None if name in set(roots["type"]) else name, "model")


def module_at(run: PreparedProfile, path: str) -> str:
    # A module that is no attribute of its caller, as in `<ReLU>`, cannot be reached.
    inner = re.split(r"\.?<", path)[0].partition(".")[2]
    return model_of(run, path) + (f".get_submodule({inner!r})" if inner else "")


def optimizer_of(run: PreparedProfile, kind: str | None = None) -> str:
    fitting = (one.variable for one in run.setup.optimizers if kind in (None, one.type))
    return variable(next(fitting, None), "optimizer")


def with_optimizer_note(run: PreparedProfile, code: str, *kinds: str) -> str:
    """For code that names optimizers of these kinds, which may have no variable of the user's."""
    names = [variable(one.variable, "") for one in run.setup.optimizers if one.type in kinds]
    return code if names and all(names) else _UNNAMED_OPTIMIZER + code


def optimize_call(run: PreparedProfile, remedy: str | None) -> str:
    """The call of `dl.optimize` that tries this remedy."""
    arguments, note = ["step", model_of(run)], ""
    if run.setup.optimizers or run.phases.get("optimizer"):
        arguments.append(name := optimizer_of(run))
        if name not in {one.variable for one in run.setup.optimizers}:
            note = _STEPS_OPTIMIZER
    if remedy in ("bf16", "int8", "cut_backward"):
        arguments.append(f'allow=("{remedy}",)')
    return f"{note}dl.optimize({', '.join(arguments)})"


def optimizing(run: PreparedProfile, remedy: str) -> str:
    return f"import dlprof_jupyter as dl\n\n{STEP_NOTE}{optimize_call(run, remedy)}.apply()"
