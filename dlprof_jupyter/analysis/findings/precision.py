"""Whether bfloat16 is used where it helps, and only there."""

import re

from dlprof_jupyter.analysis.findings.finding import Finding
from dlprof_jupyter.analysis.findings.prepared_profile import (
    HEAVY,
    PreparedProfile,
    matches,
    named,
    shape_text,
    total,
)
from dlprof_jupyter.analysis.findings.snippets import model_of
from dlprof_jupyter.profiles.facts import Environment

_HEAVY_KINDS = ("convolution", "deconvolution", "inner_product", "matmul", "gemm")
# Below this much work in a call, converting the inputs costs about what bfloat16 gains.
_FLOPS_WORTH_CONVERTING = 5e7
_HALVES = "c10::(BFloat16|Half)"
# With no `dtype` argument, or writing into a 16-bit result.
_NARROW_SUM = rf"^{_HALVES}, (ScalarList, Scalar, )?$|^{_HALVES}, .*{_HALVES}$"
_FEWEST_TERMS = 16


def bf16_unused(run: PreparedProfile) -> Finding | None:
    unit = _bf16_unit(run.machine)
    if not unit or _heavy_ms(run, "c10::BFloat16", "bf16", 0)[0]:
        return None
    ms, module = _heavy_ms(run, "float", "f32", _FLOPS_WORTH_CONVERTING)
    if not run.exceeds(ms, 0.3):
        return None
    fraction = 0.4 if unit == "AMX" else 0.2
    return Finding(
        id="bf16_unused",
        title="Run the matrix work in bfloat16",
        evidence=(
            f"Large float32 products and convolutions take {run.amount(ms)}, on a processor "
            f"with {unit}. Results change slightly, so check the model's accuracy."
        ),
        saving_ms=run.saving(ms, fraction),
        method=f"{fraction:.0%} of the time in those calls",
        code=(
            'with torch.autocast("cpu", dtype=torch.bfloat16):\n'
            f"    outputs = {model_of(run, module)}(inputs)\n"
            "outputs = outputs.float()  # the loss stays in float32"
        ),
        module=module,
        remedy="bf16",
    )


def bf16_emulated(run: PreparedProfile) -> Finding | None:
    if _bf16_unit(run.machine) != "":
        return None
    ms, module = _heavy_ms(run, "c10::BFloat16", "bf16", 0)
    if not run.exceeds(ms, 0.1):
        return None
    model = model_of(run, module)
    return Finding(
        id="bf16_emulated",
        title="Use float32: bfloat16 is emulated here",
        evidence=(
            f"bfloat16 products and convolutions take {run.amount(ms)}, and the processor "
            f"({run.machine.isa or run.machine.cpu}) has no instructions for them."
        ),
        saving_ms=run.saving(ms, 0.2),
        method="a fifth of the time in those calls",
        code=(
            "# If a framework switches autocast on, use its option instead: bf16=False for\n"
            '# Trainer, or precision="32" for Lightning.\n'
            f"{model}.float()\n"
            'with torch.autocast("cpu", enabled=False):\n'
            f"    outputs = {model}(inputs.float() if inputs.is_floating_point() else inputs)"
        ),
        module=module,
    )


def bf16_loss(run: PreparedProfile) -> Finding | None:
    ops = run.shaped[(run.shaped["phase"] == "loss") & (run.shaped["elements"] >= _FEWEST_TERMS)]
    sums = matches(ops["name"], "^aten::(sum|mean)$") & matches(ops["dtypes"], _NARROW_SUM)
    picks = matches(ops["name"], "^aten::nll_loss(2d)?_forward") & matches(ops["dtypes"], _HALVES)
    narrow = ops[sums | picks]
    if narrow.empty:
        return None
    worst = narrow.iloc[int(narrow["elements"].to_numpy().argmax())]
    kind, digits = ("bfloat16", "two or three") if "BF" in worst["dtypes"] else ("float16", "three")
    return Finding(
        id="bf16_loss",
        title="Compute the loss in float32",
        evidence=(
            f"{worst['name']} reduces {shape_text(worst['largest'])} values to a {kind} loss, "
            f"which keeps {digits} digits. This costs accuracy rather than time."
        ),
        code="loss = criterion(outputs.float(), targets)  # and float32 targets, if they are real",
        module=run.module_of(narrow),
    )


def _bf16_unit(machine: Environment) -> str | None:
    """Empty if the processor has none, and None if that is unknown."""
    isa, flags = machine.isa or "", machine.cpu_flags
    # What oneDNN says that it uses counts for more than what the processor offers.
    if isa.startswith("Intel "):
        native = re.search(r"bfloat16|AVX10|float16", isa)
        return "AMX" if "AMX" in isa else "bfloat16 instructions" if native else ""
    if flags is None:
        return None
    return "AMX" if "amx_bf16" in flags else "bfloat16 instructions" if "bf16" in flags else ""


def _heavy_ms(
    run: PreparedProfile, dtype: str, logged: str, least_flops: float
) -> tuple[float, str | None]:
    if run.profile.source == "log":
        calls = run.primitives
        rows, time = (
            calls[calls["kind"].isin(_HEAVY_KINDS) & (calls["dtype"] == logged)],
            "total_ms",
        )
    else:
        ops = named(run.ops, (*HEAVY, "aten::_slow_conv2d_forward", "aten::_slow_conv2d_backward"))
        rows, time = ops[matches(ops["dtypes"], f"^{dtype},")], "self_ms"
    if least_flops:
        rows = rows[rows["flops"] >= least_flops * rows["calls"]]
    ms = total(rows, time)
    return ms, run.module_of(rows) if run.exceeds(ms, 0.1) else None
