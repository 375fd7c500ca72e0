"""A line of Python that takes long outside PyTorch's operators."""

import re
import sys

import pandas as pd

from dlprof_jupyter.analysis.findings.finding import Finding
from dlprof_jupyter.analysis.findings.prepared_profile import PreparedProfile, matches, total
from dlprof_jupyter.analysis.findings.snippets import by_hand
from dlprof_jupyter.analysis.lines import (
    COMPILING,
    IMPORTING,
    grouped,
    most_of,
    place_of,
    with_causes,
)

_LEAST_MS, _LEAST_SHARE = 300, 0.1
_WITHOUT_OPERATORS = {
    *sys.stdlib_module_names,
    *("pandas", "numpy", "scipy", "sklearn", "polars", "pyarrow", "PIL", "matplotlib", "nltk"),
    *("tokenizers", "tqdm", "wandb", "tensorboard", "mlflow", "requests", "ipykernel"),
}
_NO_OPERATORS_IN = re.compile(r"Tokenizer|^torch\.(save|load)$|^safetensors\.")
_ADVICE = {
    r"\.(apply|applymap|iterrows|itertuples)\b": (
        "pandas runs Python for each row here. Use operations on whole columns, such as "
        "arithmetic, .str methods or numpy.where."
    ),
    r"(?i)tokeniz": "Tokenise whole batches with a fast tokenizer, once, and keep the result.",
    r"torch\.save|safetensors\.save|save_pretrained|(?i:save_?checkpoint)": (
        "Save less often, or save only the weights that change."
    ),
    r"\b(logging|tqdm|wandb|tensorboard|mlflow|matplotlib|print)\b": "Log or draw less often.",
    r"\bsleep\(|\b(socket|requests|urllib|subprocess|threading)\.": (
        "This line waits. Start that work earlier, or do it beside the model's."
    ),
}
_IN_A_FRAMEWORK = "The library does this between the passes. It may have a setting to do it less."
_GENERAL = "Do this once before the loop and keep the result, or do it on whole arrays."


def hot_line(run: PreparedProfile) -> Finding | None:
    lines = with_causes(run.profile.lines)
    outside = lines[
        (lines["phase"] != "data")
        & lines["file"].notna()
        & ~lines["inside"].isin((COMPILING, IMPORTING))
    ]
    if total(outside) < _LEAST_MS:
        return None
    last = outside["inside"].fillna(outside["call"].fillna("")).astype(object)
    is_certain = last.map(_has_no_operators).astype(bool)
    # An operator has no frame, so any other line between the passes may have been running some.
    is_possible = (outside["phase"] == "other") & ~matches(last, r"^torch\.")
    is_possible &= ~matches(outside["code"], r"\btorch\.|\bF\.| @ |\.(item|cpu|tolist)\(")
    outside = outside.assign(is_certain=is_certain)[is_certain | is_possible]
    operators_ms = _operators_between_passes(run)

    def sure_ms(rows: pd.DataFrame) -> float:
        certain = total(rows[rows["is_certain"]])
        return certain + max(0, total(rows) - certain - operators_ms)

    found = [
        (sure_ms(rows), prefix, rows)
        for prefix in ("", "outer_")
        for rows in grouped(outside, [f"{prefix}file", f"{prefix}line", "cause"], 5)
    ]
    # The inner line says more, unless the time is spread over a function that one line calls.
    ms, prefix, rows = max(
        found, key=lambda one: one[0] * (0.6 if one[1] else 1), default=(0, "", outside)
    )
    if ms < _LEAST_MS or not run.exceeds(ms, _LEAST_SHARE):
        return None
    return _finding(run, ms, prefix, rows)


def _finding(run: PreparedProfile, ms: float, prefix: str, rows: pd.DataFrame) -> Finding:
    place = place_of(rows[f"{prefix}file"].iloc[0], rows[f"{prefix}line"].iloc[0])
    code = most_of(rows, f"{prefix}code")
    (costliest,) = grouped(rows, ["call", "inside"], 1)
    calls = [name for column in ("call", "inside") if (name := most_of(costliest, column))]
    signs = " ".join(filter(None, (code, most_of(rows, "outer_code"), *calls)))
    general = _IN_A_FRAMEWORK if most_of(rows, "cause") else _GENERAL
    advice = next((text for sign, text in _ADVICE.items() if re.search(sign, signs)), general)
    subject = f"`{code}`" if code else "This line"
    beneath = f"; its costliest call is {' → '.join(calls)}" if calls else ""
    return Finding(
        id="hot_line",
        title=f"Speed up the Python at {place}",
        evidence=(
            f"By {int(total(rows, 'samples')):,} stack samples, {subject} takes {run.amount(ms)} "
            f"outside PyTorch's operators{beneath}. {advice}"
        ),
        saving_ms=min(ms, run.whole_ms) / 2,
        method="half of the line's time",
        code=by_hand(f"{advice} The Code tab and the profile's .lines show what is beneath it."),
    )


def _has_no_operators(call: str) -> bool:
    return call.partition(".")[0] in _WITHOUT_OPERATORS or bool(_NO_OPERATORS_IN.search(call))


def _operators_between_passes(run: PreparedProfile) -> float:
    """Those that count as other, and those that were moved from there to the loss or forward."""
    lines = run.profile.lines
    moved = total(lines[lines["phase"] == "other"]) - run.phases.get("other", 0)
    return max(0, moved) + total(run.ops[run.ops["phase"] == "other"], "self_ms")
