"""Operators that would be cheaper as one: optimizers, losses, tiny calls and copies."""

import pandas as pd

from dlprof_jupyter.analysis.findings.finding import Finding
from dlprof_jupyter.analysis.findings.prepared_profile import (
    HEAVY,
    PreparedProfile,
    costliest,
    matches,
    named,
    shape_text,
    total,
)
from dlprof_jupyter.analysis.findings.snippets import (
    NO_SECOND_DERIVATIVES,
    by_hand,
    comment,
    compiling,
    model_of,
    optimizer_remedy,
    optimizers_of,
    remedy_call,
)
from dlprof_jupyter.analysis.operator_costs import PRODUCTS

# The share of its time that a fused update saves at least, going by its passes over memory.
_FUSED_GAINS = {"Adam": 0.5, "AdamW": 0.5, "Adagrad": 1 / 3, "SGD": 0.25}
_ELEMENTWISE = r"^aten::(mul|add|r?sub|div|pow|exp|log|log1p|neg|abs|sigmoid|clamp|where|sqrt)_?$"
_LARGE_LOSS, _PASSES_OF_A_COMPOSED_LOSS = 50_000, 4
_TINY_MS, _MANY_IN_A_STEP, _MANY_IN_A_RUN = 0.025, 150, 2000
_COMPILED_LOSS = by_hand(
    f"Put @torch.compile above the function that computes the loss. {NO_SECOND_DERIVATIVES}"
)
_COPIES = ("aten::copy_", "aten::cat", "aten::stack")


def unfused_optimizer(run: PreparedProfile) -> Finding | None:
    ops = run.profile.ops
    labels = ops[matches(ops["name"], r"^Optimizer\.step#")]
    if labels.empty or run.compiled:
        return None
    label = costliest(labels, "name")
    kind = label.partition("#")[2].removesuffix(".step")
    # A closure's passes are inside the label, but not in the phase.
    ms = min(total(named(labels, (label,))), run.phases.get("optimizer", 0))
    updates = run.ops[run.ops["phase"] == "optimizer"]
    package = next((one.package for one in run.setup.optimizers if one.type == kind), "torch")
    if package == "dlprof_jupyter" or matches(updates["name"], "_fused_").any():
        return None
    advice = _faster_optimizer(run, kind, package, updates)
    if advice is None or not run.exceeds(ms * advice[0], 0.04):
        return None
    gain, code, remedy = advice
    return Finding(
        id="unfused_optimizer",
        title=f"Fuse the {kind} update",
        evidence=(
            f"{kind} takes {run.amount(ms)}. It updates each tensor with a series of separate "
            "operators, and each of them is a pass over memory."
        ),
        saving_ms=run.saving(ms, gain),
        method=f"{gain:.0%} of the time in the optimizer's step",
        code=code,
        remedy=remedy,
    )


def expensive_loss(run: PreparedProfile) -> Finding | None:
    ops = run.shaped[(run.shaped["elements"] >= _LARGE_LOSS) & ~run.shaped["name"].isin(HEAVY)]
    ops = ops[ops["phase"] != "optimizer"]
    in_loss = ops[ops["phase"] == "loss"]
    if in_loss.empty:
        return None
    shape = in_loss.groupby("largest")["self_ms"].sum().idxmax()
    alike = ops.loc[[one == shape for one in ops["largest"]]]
    # Inside a model's own forward, only torch's loss operators count as the loss phase.
    names = set(alike["name"][alike["phase"] != "backward"])
    focal = {"aten::sigmoid", "aten::pow", "aten::binary_cross_entropy_with_logits"} <= names
    ms = total(alike, "self_ms") if focal else _composed_loss_ms(run, alike)
    if not run.exceeds(ms, 0.06 if focal else 0.15):
        return None
    module = run.module_of(alike[alike["phase"] == "loss"])
    what = "A focal loss written as separate operators" if focal else "The loss"
    return Finding(
        id="expensive_loss",
        title="Use the fused focal loss" if focal else "Fuse the loss",
        evidence=(
            f"{what} makes many passes over {shape_text(shape)} values. "  # type: ignore[arg-type]
            f"Forward and backward, they take {run.amount(ms)}."
        ),
        saving_ms=run.saving(ms, 0.6 if focal else 1 / 3),
        method=f"{'three fifths' if focal else 'a third'} of the time in those passes",
        code=_fused_focal_loss(run, module) if focal else _COMPILED_LOSS,
        module=module,
        remedy="focal_loss" if focal else "compile",
    )


def tiny_operators(run: PreparedProfile) -> Finding | None:
    ops = run.ops[run.ops["phase"].isin(("forward", "loss", "backward", "other"))]
    tiny = ops[ops["self_ms"] < _TINY_MS * ops["calls"]]
    # Only the operator that does the work has bytes, so nested calls count once.
    working = tiny[tiny["bytes"].notna() & (tiny["phase"] != "backward")]
    calls, ms = total(working, "calls"), total(tiny, "self_ms")
    many = _MANY_IN_A_STEP * len(run.profile.steps) or _MANY_IN_A_RUN
    if run.compiled or calls < many or not run.exceeds(ms, 0.2):
        return None
    module = run.module_of(working, "calls")
    return Finding(
        id="tiny_operators",
        title="Merge the tiny operators",
        evidence=(
            f"{calls:,.0f} operator calls, led by {costliest(working, 'name')}, do under "
            f"{_TINY_MS * 1000:.0f} µs of work each. Calls that small take {run.amount(ms)}, "
            "mostly in dispatch. Replace loops with batched operators, or compile."
        ),
        saving_ms=run.saving(ms, 0.5),
        method="half of the time in those calls, not counting the time to compile",
        code=compiling(run, module),
        module=module,
        remedy="compile",
    )


def copies_around_products(run: PreparedProfile) -> Finding | None:
    sites = run.profile.call_sites
    if sites.empty:
        sites = run.ops.assign(module=None, parent=None, site=-1)
    sites = sites[sites["phase"].isin(("forward", "loss", "other"))]
    products, copies = named(sites, PRODUCTS), named(sites, _COPIES)
    # Adding the bias starts with a copy, which is part of the product.
    biased = named(products, ("aten::addmm", "aten::baddbmm"))
    is_bias = copies["parent"].isin(biased["site"])
    copies = copies[~is_bias]
    by_module = pd.DataFrame(
        {
            name: rows["self_ms"].groupby(rows["module"].fillna("")).sum()
            for name, rows in (("products", products), ("copies", copies))
        }
    )
    worse = by_module[by_module["copies"] > by_module["products"]]
    if run.ran("convolution"):
        # Outside modules, the copies cannot be told from those that feed the convolutions.
        worse = worse[worse.index != ""]
    ms = total(worse, "copies")
    if not run.exceeds(ms, 0.1):
        return None
    module = str(worse["copies"].idxmax()) or None
    hint = comment(
        "Convert and concatenate fixed operands once, outside the step. A product reads a "
        "transposed matrix as it is, without .contiguous(). Compiling merges the rest."
    )
    return Finding(
        id="copies_around_products",
        title="Copy less around the matrix products",
        evidence=(
            f"Copying, converting and concatenating take {run.amount(ms)}, which is "
            f"{ms / max(total(worse, 'products'), 1e-9):,.1f} times the products beside them."
        ),
        saving_ms=run.saving(ms, 0.5),
        method="half of the time in those copies",
        code=f"{hint}\n{compiling(run, module)}",
        module=module,
        remedy="compile",
    )


def _faster_optimizer(
    run: PreparedProfile, kind: str, package: str, updates: pd.DataFrame
) -> tuple[float, str, str | None] | None:
    """The share saved, the code and the remedy."""
    names = optimizers_of(run, kind)
    if kind in _FUSED_GAINS and package == "torch":
        # Without momentum SGD makes one pass already, and no fused update takes sparse gradients.
        one_pass = kind == "SGD" and not matches(updates["name"], "mul_").any()
        if one_pass or run.ran("sparse_backward|sparse_coo"):
            return None
        known = [name for name in names if name]
        parts = [optimizer_remedy(known, "fused_optimizer")] if known else []
        if None in names:
            parts.append(
                by_hand(
                    f"Pass fused=True where you make the {kind} that no variable is known to hold. "
                    'If a framework makes it, use its option, as in optim="adamw_torch_fused".'
                )
            )
        return _FUSED_GAINS[kind], "\n".join(parts), "fused_optimizer"
    if "lamb" in kind.lower():
        code = by_hand(
            "Make the optimizer with dlprof_jupyter.nn.Lamb(parameters, lr, betas, eps, "
            "weight_decay) instead. It starts with fresh moments, corrects their bias, decouples "
            "weight decay and does not clip. Where yours differs in that, so will training."
        )
        return 0.5, code, None
    if kind in ("RMSprop", "NAdam", "RAdam", "Adamax", "Adadelta") and package == "torch":
        name = names[0] or "optimizer"
        code = by_hand(
            f"Uncomment this, and call compiled_update() in place of {name}.step(). If the "
            "learning rate changes, make it a tensor, or each new value is compiled anew.",
            f"import torch\n\ncompiled_update = torch.compile({name}.step)",
        )
        return 0.25, code, None
    return None


def _fused_focal_loss(run: PreparedProfile, module: str | None) -> str:
    model = model_of(run, module)
    hint = comment(
        "This finds a function or module with `focal` in its name. In place of any other focal "
        "loss, call dlprof_jupyter.nn.sigmoid_focal_loss."
    )
    return f"{hint}\n{remedy_call('focal_loss', **({'model': model} if model else {}))}"


def _composed_loss_ms(run: PreparedProfile, alike: pd.DataFrame) -> float:
    """Zero for a loss that is one of torch's own, or a few operators."""
    loss = alike[alike["phase"] == "loss"]
    passes = loss[matches(loss["name"], _ELEMENTWISE) & loss["bytes"].notna()]
    few = total(passes, "calls") < _PASSES_OF_A_COMPOSED_LOSS * max(run.steps, 1)
    # Our own focal loss makes many passes too, but over chunks that stay in cache.
    if few or run.ran("^_FocalLoss$"):
        return 0
    backward = alike[(alike["phase"] == "backward") & matches(alike["name"], _ELEMENTWISE)]
    forward_ms = total(loss, "self_ms")
    # The model's own backward may work on tensors of the same shape.
    return forward_ms + min(total(backward, "self_ms"), 2 * forward_ms)
