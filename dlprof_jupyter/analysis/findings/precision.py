"""Whether bfloat16 is used where it helps, and only there."""

import re
from enum import Enum, auto

from dlprof_jupyter.analysis.findings.finding import Finding
from dlprof_jupyter.analysis.findings.prepared_profile import (
    HEAVY,
    PreparedProfile,
    matches,
    named,
    shape_text,
    total,
)
from dlprof_jupyter.analysis.findings.snippets import by_hand, model_remedy
from dlprof_jupyter.profiles.facts import Environment

_HEAVY_KINDS = ("convolution", "deconvolution", "inner_product", "matmul", "gemm")
# Below this much work in a call, converting the inputs costs about what bfloat16 gains.
_FLOPS_WORTH_CONVERTING = 5e7
# MSVC puts the word "struct" before these.
_BFLOAT16, _HALVES = "(struct )?c10::BFloat16", "(struct )?c10::(BFloat16|Half)"
# With no `dtype` argument, or writing into a 16-bit result.
_NARROW_SUM = rf"^{_HALVES}, (ScalarList, Scalar, )?$|^{_HALVES}, .*{_HALVES}$"
_FEWEST_TERMS = 16
_LOWER_PRECISION = (
    "This lowers the precision: products and convolutions run in bfloat16, with two or three "
    "digits where float32 has seven. Results and training change, so check the model's accuracy."
)


class _Bf16Support(Enum):
    """What a processor can do with bfloat16."""

    UNKNOWN = auto()
    NOTHING = auto()
    CONVERT = auto()
    COMPUTE = auto()
    AMX = auto()


def bf16_unused(run: PreparedProfile) -> Finding | None:
    support = _bf16_support(run.machine)
    if not computes_bf16(run.machine) or _heavy_ms(run, _BFLOAT16, "bf16", 0)[0]:
        return None
    ms, module = _heavy_ms(run, "float", "f32", _FLOPS_WORTH_CONVERTING)
    if not run.exceeds(ms, 0.3):
        return None
    unit = "AMX" if support is _Bf16Support.AMX else "bfloat16 instructions"
    # On AMD's cores these calls run two to three times as fast. Others without AMX gain less.
    fraction = 0.6 if support is _Bf16Support.AMX or "AMD" in (run.machine.cpu or "") else 0.2
    return Finding(
        id="bf16_unused",
        title="Run the matrix work in bfloat16",
        evidence=(
            f"Large float32 products and convolutions take {run.amount(ms)}, on a processor "
            f"with {unit}. bfloat16 has less precision, so results change."
        ),
        saving_ms=run.saving(ms, fraction),
        method=f"{fraction:.0%} of the time in those calls",
        code=model_remedy(run, "bf16", module, _LOWER_PRECISION),
        module=module,
        remedy="bf16",
    )


def bf16_emulated(run: PreparedProfile) -> Finding | None:
    support = _bf16_support(run.machine)
    if support not in (_Bf16Support.NOTHING, _Bf16Support.CONVERT):
        return None
    # Decoding is bound by the weights' size, so there the types were timed instead.
    decoding = run.stats.generation
    if decoding and decoding.weight_type == "bfloat16" and decoding.decode_ms > run.whole_ms / 2:
        return None
    ms, module = _heavy_ms(run, _BFLOAT16, "bf16", 0)
    if not run.exceeds(ms, 0.1):
        return None
    lack = "has no instructions for them"
    if support is _Bf16Support.CONVERT:
        lack = "can only convert bfloat16, and computes in float32"
    return Finding(
        id="bf16_emulated",
        title="Use float32: bfloat16 is emulated here",
        evidence=(
            f"bfloat16 products and convolutions take {run.amount(ms)}, and the processor "
            f"({run.machine.isa or run.machine.cpu}) {lack}."
        ),
        saving_ms=run.saving(ms, 0.2),
        method="a fifth of the time in those calls",
        code=by_hand(
            "Take out torch.autocast, or switch it off with bf16=False for Trainer or "
            'precision="32" for Lightning. If the weights are bfloat16, call .float() on the model '
            "before its optimizer is made, and on each batch. This raises the precision to "
            "float32, so results change, and those tensors take twice the memory."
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
        code=by_hand(
            "Call .float() on the outputs, and on real-valued targets, where they go into the "
            "loss. This raises its precision to float32, so it and its gradients change slightly."
        ),
        module=run.module_of(narrow),
    )


def computes_bf16(machine: Environment) -> bool:
    return _bf16_support(machine) in (_Bf16Support.COMPUTE, _Bf16Support.AMX)


def _bf16_support(machine: Environment) -> _Bf16Support:
    isa, flags = machine.isa or "", machine.cpu_flags
    # What oneDNN says that it uses counts for more than what the processor offers.
    if isa.startswith("Intel "):
        if "AMX" in isa:
            return _Bf16Support.AMX
        if not re.search(r"bfloat16|AVX ?10", isa):
            return _Bf16Support.NOTHING
        # With AVX2, "bfloat16 support" is AVX-NE-CONVERT, and there are no backward kernels.
        return _Bf16Support.CONVERT if isa.startswith("Intel AVX2") else _Bf16Support.COMPUTE
    if flags is None:
        return _Bf16Support.UNKNOWN
    return (
        _Bf16Support.AMX
        if "amx_bf16" in flags
        else _Bf16Support.COMPUTE
        if "bf16" in flags
        else _Bf16Support.NOTHING
    )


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
