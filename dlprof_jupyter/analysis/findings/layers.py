"""Work that the model need not do: separate norms, needless gradients and dense embeddings."""

import math
from itertools import pairwise

import pandas as pd

from dlprof_jupyter.analysis.findings.finding import Finding
from dlprof_jupyter.analysis.findings.prepared_profile import (
    PreparedProfile,
    matches,
    named,
    shape_text,
    total,
)
from dlprof_jupyter.analysis.findings.snippets import (
    by_hand,
    model_of,
    model_remedy,
    module_at,
    optimizers_of,
)

# Less than autograd takes to make one node and save its inputs.
_NODE_MS = 0.001
_MOST_LISTED = 200
_TAKE_SPARSE = ("SGD", "Adagrad", "SparseAdam")


def frozen_batch_norm(run: PreparedProfile) -> Finding | None:
    modules = run.profile.modules
    paths = [layer.path for layer in run.setup.layers if layer.role == "frozen_norm"]
    norms = modules[modules["path"].isin(paths) | matches(modules["type"], "(?i)frozen.*norm")]
    sites = run.profile.call_sites
    if len(norms) and len(sites):
        multiplying = named(sites, ("aten::mul", "aten::mul_"))["module"]
        norms = norms[norms["path"].isin(multiplying) & ~norms["path"].isin(_one_call(sites))]
    times = norms["forward_ms"] + norms["backward_ms"]
    ms = float(times.sum()) if run.profile.source == "run" else _scale_and_shift_ms(run)
    if not run.exceeds(ms, 0.015):
        return None
    where = f" in {len(norms):,} modules" if len(norms) > 1 else ""
    module = str(norms["path"].iloc[int(times.fillna(0).argmax())]) if len(norms) else None
    return Finding(
        id="frozen_batch_norm",
        title="Fold frozen batch norm into the convolutions",
        evidence=(
            f"Frozen batch norm{where} runs as separate multiplications and additions, which take "
            f"{run.amount(ms)}. A fixed scale and shift can go into the convolution before it."
        ),
        saving_ms=run.saving(ms, 0.5),
        method="half of the time in those norms",
        code=model_remedy(run, "fold_norm", module),
        module=module,
        remedy="fold_norm",
    )


def unfolded_batch_norm(run: PreparedProfile) -> Finding | None:
    layers, modules = run.setup.layers, run.profile.modules
    types = dict(zip(modules["path"], modules["type"], strict=True))
    paths = [
        layer.path
        for before, layer in pairwise(layers)
        if layer.role == "eval_norm" and str(types.get(before.path)).startswith("Conv")
    ]
    norms = modules[modules["path"].isin(paths)]
    if len(sites := run.profile.call_sites):
        # A norm that is folded already is still called, but computes nothing.
        norms = norms[norms["path"].isin(_one_call(sites))]
    ms = total(norms, "forward_ms")
    if run.trains or not run.exceeds(ms, 0.12):
        return None
    module = str(norms["path"].iloc[int(norms["forward_ms"].argmax())])
    return Finding(
        id="unfolded_batch_norm",
        title="Fold batch norm into the convolutions",
        evidence=(
            f"Batch norm in eval mode, straight after a convolution, takes {run.amount(ms)}. "
            "Its fixed scale and shift can go into that convolution's weights."
        ),
        saving_ms=run.saving(ms, 0.5),
        method="half of the time in those norms",
        code=model_remedy(run, "fold_norm", module),
        module=module,
        remedy="fold_norm",
    )


def frozen_backward(run: PreparedProfile) -> Finding | None:
    layers, optimizers = run.setup.layers, run.setup.optimizers
    first = next((n for n, layer in enumerate(layers) if layer.optimized), None)
    # An optimizer with tensors of its own may be learning the input, or copies of the weights.
    if first is None or any(one.strays for one in optimizers):
        return None
    modules = run.profile.modules.drop_duplicates("path").set_index("path")
    backward, calls = modules["self_backward_ms"].to_dict(), modules["calls"].to_dict()
    trained = [layer.path for layer in layers if layer.optimized]
    callers = {path[:end] for path in trained for end in range(len(path)) if path[end] == "."}
    # A module that is called more often than the first trained one also runs after it.
    often = 1.2 * calls.get(layers[first].path, 0)
    before = {
        layer.path: backward.get(layer.path, 0)
        for layer in layers[:first]
        if layer.path not in callers and calls.get(layer.path, 0) <= often
    }
    unused = [layer.path for layer in layers if layer.trainable and not layer.optimized]
    # After a trained layer the gradient must still pass through; only the weights' part can go.
    wasted = {path: backward.get(path, 0) / 3 for path in unused} | before
    ms = sum(wasted.values())
    if not run.exceeds(ms, 0.04):
        return None
    module = max(wasted, key=wasted.__getitem__)
    if unused:
        cause = f"{len(unused):,} of them have weights that need gradients and are in no optimizer"
        code = _frozen_unless_optimized(run, unused)
    elif any(str(layer.role).endswith("embedding") for layer in layers[:first]):
        cause = "They are frozen, but the output of the embedding is made to need a gradient"
        code = by_hand(
            "In transformers, gradient checkpointing switches that on, and this switches it off "
            "afterwards. Layers checkpointed with use_reentrant=True then stop learning, so "
            "uncomment it only if you have none:",
            f"{model_of(run, module) or 'model'}.disable_input_require_grads()",
        )
    else:
        cause = "They are frozen, but their input needs a gradient"
        code = by_hand(
            "Call .detach() on the model's input, or make it without requires_grad. The input, and "
            "whatever computed it, then gets no gradient."
        )
    return Finding(
        id="frozen_backward",
        title="Stop the backward pass at the frozen layers",
        evidence=f"Backward spends {run.amount(ms)} on layers that nothing updates. {cause}.",
        saving_ms=run.saving(ms, 0.9),
        method=(
            "nine tenths of the backward time before the first trained layer, and three tenths "
            "of it in untrained layers after that"
        ),
        code=code,
        module=module,
        remedy="cut_backward",
    )


def autograd_in_inference(run: PreparedProfile) -> Finding | None:
    setup, steps = run.setup, run.profile.steps
    modes = {(mode.path, mode.training, mode.with_grad) for mode in setup.modes}
    evaluations = int(steps["kind"].isin(["inference", "prefill", "decode"]).sum())
    recording = [layer for layer in setup.layers if layer.trainable and layer.with_grad]
    for mode in setup.modes:
        path = mode.path
        layers = [one.path for one in recording if f"{one.path}.".startswith(f"{path}.")]
        if run.trains:
            evaluated = not mode.training and (path, True, True) in modes
            fits = evaluated and evaluations > 0 and (path, False, False) not in modes
        else:
            # One call in training mode may get its backward pass in the next cell.
            fits = not setup.optimizers and (not mode.training or evaluations > 1)
        if mode.with_grad and layers and fits:
            return Finding(
                id="autograd_in_inference",
                title="Switch autograd off for inference",
                evidence=(
                    f"{path} runs with autograd on, and no backward pass follows. Its layers keep "
                    "their inputs in memory for one, and torch's inference fast paths are off."
                ),
                saving_ms=run.saving(_NODE_MS * len(layers) * max(evaluations, 1)),
                method="a floor: 1 µs for each layer with weights in each step",
                code=by_hand(
                    "Put `with torch.no_grad():` around the loop or the call that evaluates "
                    f"{module_at(run, path)}. Its outputs stay the same, but no gradient can be "
                    "taken from them."
                ),
                module=path,
            )
    return None


def dense_embedding(run: PreparedProfile) -> Finding | None:
    if not run.ran("embedding(_bag)?_dense_backward"):
        return None
    ops = run.shaped
    lookups = named(ops, ("aten::embedding", "aten::embedding_bag"))
    lookups = lookups.loc[[len(one) > 1 and len(one[0]) == 2 for one in lookups["inputs"]]]
    # A table that is also the weight of a linear layer gets a dense gradient from that.
    tied = {one[1] for one in named(ops, ("aten::linear",))["inputs"] if len(one) > 1}
    used = {one[0]: math.prod(one[1]) for one in lookups["inputs"].iloc[::-1]}
    tables = {shape for shape, rows in used.items() if 0 < rows <= shape[0] / 10} - tied
    most = max(map(math.prod, tables), default=0)
    tables = {shape for shape in tables if math.prod(shape) >= most / 20}
    updating = ops["phase"].isin(("backward", "optimizer"))
    ms = total(ops[updating & ops["largest"].isin(tables)], "self_ms")
    if not run.exceeds(ms, 0.15):
        return None
    lookups = lookups.loc[[one[0] in tables for one in lookups["inputs"]]]
    sites = named(run.profile.call_sites, lookups["name"].unique())
    looking = set(sites["module"][sites["shapes"].isin(lookups["shapes"])])
    dense = [one.path for one in run.setup.layers if one.role == "dense_embedding"]
    paths = [path for path in dense if path in looking][:_MOST_LISTED]
    largest = max(tables, key=math.prod)
    return Finding(
        id="dense_embedding",
        title="Make the embedding gradients sparse",
        evidence=(
            f"A call looks up at most {used[largest]:,} rows of a {shape_text(largest)} table, "
            f"yet gradients and updates cover whole tables, which takes {run.amount(ms)}."
        ),
        saving_ms=run.saving(ms, 0.5),
        method="half of the backward and optimizer time on whole tables",
        code=_made_sparse(run, paths),
        module=run.module_of(lookups),
    )


def _frozen_unless_optimized(run: PreparedProfile, paths: list[str]) -> str:
    models = sorted({model_of(run, path) for path in paths[:_MOST_LISTED]}, key=str)
    optimizers = optimizers_of(run)
    text = (
        "This freezes the weights that are in no optimizer, which changes more than speed: "
        "gradient clipping no longer counts them, and they need requires_grad_(True) before any "
        "optimizer can train them. List every optimizer, also one that did not step in this "
        "profile, and uncomment."
    )
    for role, names in (("model", models), ("optimizer", optimizers)):
        if None in names:
            text += f" `{role}` stands for yours."
    weights = ", ".join(f"*{one or 'model'}.parameters()" for one in models)
    listed = ", ".join(one or "optimizer" for one in optimizers)
    return by_hand(
        text,
        "optimized_weights = {\n"
        f'    w for one in [{listed}] for group in one.param_groups for w in group["params"]\n'
        "}\n"
        f"for unused_weight in {{{weights}}} - optimized_weights:\n"
        "    unused_weight.requires_grad_(False).grad = None",
    )


def _made_sparse(run: PreparedProfile, paths: list[str]) -> str:
    text = "Pass sparse=True where the embeddings are made"
    text += ", or uncomment the code below. " if paths else ". "
    if all(one.type in _TAKE_SPARSE for one in run.setup.optimizers) and run.setup.optimizers:
        text += "Their optimizer must have no weight decay and no fused=True for them"
    else:
        text += (
            "Adam and most others refuse sparse gradients, so take the tables out of your "
            "optimizer, give them to torch.optim.SparseAdam, and call its step() and zero_grad() "
            "too. Training then changes: a row is updated only when it is looked up, and has no "
            "weight decay. Your optimizer's older checkpoints no longer load"
        )
    tables = (module_at(run, path) for path in paths)
    return by_hand(
        f"{text}. Leave the tables out of clip_grad_norm_, which takes no sparse gradients.",
        "\n".join(f"{one}.sparse = True\n{one}.zero_grad()" for one in tables),
    )


def _one_call(sites: pd.DataFrame) -> "pd.Series[str]":
    """The modules that scale and shift in a single operator."""
    return named(sites, ("aten::batch_norm", "aten::addcmul"))["module"]


def _scale_and_shift_ms(run: PreparedProfile) -> float:
    """Without modules: images times a value per channel, plus another, after a root of one."""
    ops = run.shaped
    if not run.ran("^aten::r?sqrt$") or run.ran("^aten::(var|std)"):
        return 0
    per_channel = ops.loc[
        [
            len(one) > 1
            and len(one[0]) == 4
            and one[1] in ((1, one[0][1], 1, 1), (one[0][1], 1, 1))
            for one in ops["inputs"]
        ]
    ]
    scales, shifts = named(per_channel, ("aten::mul",)), named(per_channel, ("aten::add",))
    return total(scales) + total(shifts) if len(scales) and len(shifts) else 0
