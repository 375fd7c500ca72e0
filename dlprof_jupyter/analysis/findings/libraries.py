"""How well oneDNN and MKL are used: layouts, implementations and the primitive cache."""

from functools import partial

import numpy as np
import pandas as pd

from dlprof_jupyter.analysis.findings.finding import Finding
from dlprof_jupyter.analysis.findings.prepared_profile import (
    PreparedProfile,
    costliest,
    matches,
    named,
    total,
)
from dlprof_jupyter.analysis.findings.snippets import by_hand, comment, model_remedy

# In oneDNN's tags a capital letter is a blocked dimension. Only weights block the first, or with
# groups the second and third, and early versions spell them with o and i.
_WEIGHT_LAYOUT = r":(A|a[BC][BC]|aB(de|dec|edc)\w*\d|[gG]?[oO][iIdhw]|hwi|d?hwg?[iI]|cdba|decab)"
_CHANNELS_FIRST = r":(abcde?|ncd?hw)\b"
_REFERENCE = r"(^|[:_])ref([_:]|$)"
_ONE_DIMENSIONAL = r"oc\d+_(ih1oh1kh1s[^_]*_)?iw"
_CHANNELS_LAST = r"src:(acd?e?b|nd?h?wc)\b"
# These have no other code, or it only hands the work to tuned kernels and reorders.
_ORDINARILY_REFERENCE = ("rnn", "reorder", "concat", "sum", "zero_pad")
_WRAPPER = r"^ref_fused|^ref_deconv(?!.*[:+]ref)"
_NATIVE_CONVOLUTIONS = r"^aten::(_slow_conv2d_|slow_conv3d_forward|slow_conv_(dilated|transpose))"
_ROUNDS_OF_NEW_SHAPES = 4
_MANY_SHAPES = 16
# The time of a smaller reorder is that of waking the threads, which the next call would pay.
_SMALL_REORDER_BYTES = 32_768
_PADDING = """\
import torch

def padded(batch, dims=(-1, -2), multiple=32):
    amounts = [0] * (2 * batch.dim())
    for dim in dims:
        amounts[2 * (~dim % batch.dim()) + 1] = -batch.shape[dim] % multiple
    return torch.nn.functional.pad(batch, amounts)"""


def reorders(run: PreparedProfile) -> Finding | None:
    calls = _reorders(run, of_weights=False)
    calls = calls[matches(calls["layout"], _CHANNELS_FIRST)]
    convolutions = run.onednn[run.onednn["kind"] == "convolution"]
    if convolutions.empty or not run.exceeds(total(calls), 0.05):
        return None
    module = run.module_of(calls)
    return Finding(
        id="reorders",
        title="Use the channels-last layout",
        evidence=(
            f"{total(calls, 'calls'):,.0f} reorders of channels-first activations take "
            f"{run.amount(total(calls))}. oneDNN convolves channels-last tensors as they are. "
            "Some networks get slower that way, so measure it."
        ),
        saving_ms=run.saving(total(calls), 0.5),
        method="half of the time in those reorders",
        code=model_remedy(run, "channels_last", module),
        module=module,
        remedy="channels_last",
    )


def weight_reorders(run: PreparedProfile) -> Finding | None:
    calls = _reorders(run, of_weights=True)
    calls = calls[~(calls["bytes"] < _SMALL_REORDER_BYTES * calls["calls"])]
    # A framework that packs its weights once reorders far less often than it convolves.
    users = run.onednn[run.onednn["kind"].isin(("convolution", "inner_product", "matmul"))]
    repeated = total(calls, "calls") >= max(total(users, "calls") / 2, 3 * len(calls))
    if run.trains or not repeated or not run.exceeds(total(calls), 0.05):
        return None
    module = run.module_of(calls)
    return Finding(
        id="weight_reorders",
        title="Pack the weights once",
        evidence=(
            "Nothing is trained, yet the weights are reordered into oneDNN's layout "
            f"{total(calls, 'calls'):,.0f} times, which takes {run.amount(total(calls))}."
        ),
        saving_ms=run.saving(total(calls), 0.75),
        method="three quarters of the time in those reorders",
        code=model_remedy(run, "prepack", module),
        module=module,
        remedy="prepack",
    )


def reference_kernels(run: PreparedProfile) -> Finding | None:
    calls = run.onednn[~run.onednn["kind"].isin(_ORDINARILY_REFERENCE)]
    calls = calls[~matches(calls["implementation"], _WRAPPER)]
    convolution = matches(calls["kind"], "convolution")
    # The remedy changes only the layout of images, and only if they are not in it already.
    movable = convolution & ~matches(calls["problem"], _ONE_DIMENSIONAL)
    movable &= ~matches(calls["layout"], _CHANNELS_LAST)
    reference = matches(calls["implementation"], _REFERENCE)
    unfolded = movable & matches(calls["implementation"], r"(^|:)gemm:(jit|blas)")
    has_remedy = run.exceeds(total(calls[movable & reference | unfolded]), 0.05)
    slow = calls[movable & reference | unfolded] if has_remedy else calls[reference]
    if not run.exceeds(total(slow), 0.05):
        return None
    worst = slow.iloc[int(slow["total_ms"].fillna(0).to_numpy().argmax())]
    module = run.module_of(slow)
    hint = comment(
        "Tuned kernels cover float32 in channels-last best. To learn why one was passed over, "
        "start Python with ONEDNN_VERBOSE=dispatch."
    )
    finding = partial(
        Finding,
        id="reference_kernels",
        title="Avoid oneDNN's fallback implementations",
        evidence=(
            f"Reference or general-purpose code takes {run.amount(total(slow))}, led by "
            f"{worst['implementation']} for the {worst['kind']} {worst['problem']}. oneDNN had no "
            "tuned kernel for that mix of data type, layout, groups and padding."
        ),
        module=module,
    )
    if not has_remedy:
        return finding(code=hint)
    return finding(
        saving_ms=run.saving(total(calls[movable & reference]) / 2 + total(calls[unfolded]) / 4),
        method="half of the time in reference code, and a quarter of that in GEMM convolutions",
        code=f"{hint}\n{model_remedy(run, 'channels_last', module)}",
        remedy="channels_last",
    )


def onednn_coverage(run: PreparedProfile) -> Finding | None:
    native = run.ops[matches(run.ops["name"], _NATIVE_CONVOLUTIONS)]
    # For small float32 inputs torch passes oneDNN over on purpose, because that is faster.
    switched_off = run.setup.onednn_enabled is False
    if not switched_off:
        native = native[matches(native["dtypes"], "^double")]
    if not run.exceeds(total(native), 0.1):
        return None
    module = run.module_of(native)
    if switched_off:
        code = "import torch\n\ntorch.backends.mkldnn.enabled = True"
    else:
        code = by_hand(
            "This lowers the precision from float64 to float32, or from 16 digits to 7, and "
            "changes the results. To accept that, call .float() on the model before its optimizer "
            "is made, and on each batch and its real-valued targets."
        )
    return Finding(
        id="onednn_coverage",
        title="Let oneDNN run the convolutions",
        evidence=(
            f"Convolutions outside oneDNN, led by {costliest(native, 'name')}, take "
            f"{run.amount(total(native))}, because "
            + ("oneDNN is switched off." if switched_off else "it has no float64 kernels.")
        ),
        saving_ms=run.saving(total(native), 1 / 3),
        method="a third of the time in those convolutions",
        code=code,
        module=module,
    )


def mkl_on_amd(run: PreparedProfile) -> Finding | None:
    machine, calls = run.machine, run.primitives
    if "AMD" not in (machine.cpu or "") or "avx512f" not in (machine.cpu_flags or ""):
        return None
    products = calls[(calls["library"] == "mkl") & (calls["dtype"] == "f32")]
    products = named(products.assign(name=products["op"]), ("aten::mm", "aten::addmm"))
    if not run.exceeds(total(products), 0.3):
        return None
    module = run.module_of(products.drop(columns="name"))
    return Finding(
        id="mkl_on_amd",
        title="Try oneDNN for the linear layers",
        evidence=(
            f"Matrix products in MKL take {run.amount(total(products))}. MKL is tuned for "
            "Intel's processors, and oneDNN can use this one's AVX-512."
        ),
        code=model_remedy(run, "onednn_linear", module),
        module=module,
        remedy="onednn_linear",
    )


def changing_shapes(run: PreparedProfile) -> Finding | None:
    created = run.onednn[run.onednn["cache_misses"].fillna(0) > 0]
    if not run.exceeds(total(created, "create_ms"), 0.04):
        return None
    late = _new_after_warmup(run, created) if run.steps > 1 else _among_many_shapes(created)
    ms = total(late, "create_ms")
    if not run.exceeds(ms, 0.04):
        return None
    return Finding(
        id="changing_shapes",
        title="Keep the input shapes steady",
        evidence=(
            f"Shapes keep changing, so oneDNN misses its cache {total(late, 'cache_misses'):,.0f} "
            f"times, and generating code for them takes {run.amount(ms)}."
        ),
        saving_ms=run.saving(ms, 0.5),
        method="half of that creation time, since padding adds work",
        code=by_hand(
            "Pad each batch to one of a few sizes, as this function does. The padding changes the "
            "results unless you mask it. With over 1,024 primitives in use, also raise "
            "ONEDNN_PRIMITIVE_CACHE_CAPACITY before Python starts.",
            _PADDING,
        ),
        module=run.module_of(late, "create_ms"),
    )


def _reorders(run: PreparedProfile, of_weights: bool) -> pd.DataFrame:
    calls = run.onednn[run.onednn["kind"] == "reorder"]
    return calls[matches(calls["layout"], _WEIGHT_LAYOUT) == of_weights]


def _new_after_warmup(run: PreparedProfile, created: pd.DataFrame) -> pd.DataFrame:
    """Nothing, unless many steps bring new primitives: a short last batch is no fault."""
    events, steps = run.profile.events, run.profile.steps.sort_values("start_ms")
    calls = events.loc[events["kind"] == "onednn", ["detail", "start_ms"]]
    first_seen = calls.groupby("detail", observed=True)["start_ms"].min()
    step = (np.searchsorted(steps["start_ms"], first_seen, side="right") - 1).clip(0)
    is_late = ~steps["warmup"].to_numpy()[step]
    if len(set(step[is_late])) < _ROUNDS_OF_NEW_SHAPES:
        return created.iloc[:0]
    details = created["implementation"] + " " + created["problem"]
    return created[~details.isin(first_seen.index[~is_late])]


def _among_many_shapes(created: pd.DataFrame) -> pd.DataFrame:
    """Without steps: one convolution's weights on many sizes of input, or an evicted primitive."""
    layer = created["problem"].str.replace(r"(mb|[io][dhw]|p[dhw])\d+", "", regex=True)
    shapes = created["problem"].groupby([layer, created["direction"]]).transform("nunique")
    return created[(shapes >= _MANY_SHAPES) | (created["cache_misses"] > 2)]
