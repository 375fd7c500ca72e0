"""oneDNN primitives as batch files for benchdnn 3.8 or later, one file per driver."""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from dlprof_jupyter.analysis.library_calls import LibraryCall, Operand
from dlprof_jupyter.analysis.library_costs import base_kind
from dlprof_jupyter.base.errors import DlprofError
from dlprof_jupyter.profiles.profile import ProfileData
from dlprof_jupyter.profiles.writing import write_files

# Each kind's driver and options. An option's value names operands ("src:wei"), whose type or
# layout it takes, or "all" for every source; an empty value is looked up by the option's name.
_TYPES, _TAGS = {"sdt": "src", "ddt": "dst"}, {"stag": "src", "dtag": "dst"}
_WEIGHTED = {"dt": "src:wei:dst", "stag": "src", "wtag": "wei", "dtag": "dst", "bia-dt": "bia"}
_PLAIN = {"dir": "", "dt": "src", "tag": "src"}
_DRIVERS: dict[str, tuple[str, dict[str, str]]] = {
    "convolution": ("conv", {"dir": "", **_WEIGHTED, "alg": ""}),
    "deconvolution": ("deconv", {"dir": "", **_WEIGHTED, "alg": ""}),
    "inner_product": ("ip", {"dir": "", **_WEIGHTED}),
    "matmul": ("matmul", _WEIGHTED),
    "pooling": ("pool", {**_PLAIN, "dt": "src:dst", "alg": ""}),
    "eltwise": ("eltwise", {**_PLAIN, "alg": "", "alpha": "", "beta": ""}),
    "softmax": ("softmax", {"dir": "", **_TYPES, **_TAGS, "alg": "", "axis": ""}),
    "logsoftmax": ("softmax", {"dir": "", **_TYPES, **_TAGS, "alg": "", "axis": ""}),
    "batch_normalization": ("bnorm", {**_PLAIN, "flags": ""}),
    "layer_normalization": ("lnorm", {**_PLAIN, "flags": ""}),
    "group_normalization": ("gnorm", {**_PLAIN, "flags": ""}),
    "lrn": ("lrn", {**_PLAIN, "alg": ""}),
    "shuffle": ("shuffle", {**_PLAIN, "axis": "", "group": ""}),
    "resampling": ("resampling", {"dir": "", **_TYPES, "tag": "src", "alg": ""}),
    "reorder": ("reorder", {**_TYPES, **_TAGS}),
    "reduction": ("reduction", {**_TYPES, **_TAGS, "alg": "", "p": "", "eps": ""}),
    "binary": ("binary", {**_TYPES, **_TAGS, "sdt": "all", "stag": "all", "alg": ""}),
    "sum": ("sum", {**_TYPES, **_TAGS, "sdt": "all", "stag": "all"}),
    "concat": ("concat", {**_TYPES, **_TAGS, "stag": "all", "axis": ""}),
    "prelu": ("prelu", {"dir": "", "sdt": "src:wei", "stag": "src:wei"}),
    "rnn": ("rnn", {"prop": "", "cfg": "src_layer", "alg": "", "direction": "", "activation": ""}),
}
_DIRECTIONS = {
    "forward_training": "FWD_D",
    "forward_inference": "FWD_I",
    "backward_data": "BWD_D",
    "backward_weights": "BWD_W",
    "backward": "BWD_DW",
}
# These stand for a float32 bias, and override --bia-dt.
_WITH_BIAS = {"FWD_D": "FWD_B", "BWD_W": "BWD_WB"}
_SPELLINGS = {
    "winograd": "wino",
    "avg": "avg_np",
    "avg_exclude_padding": "avg_np",
    "avg_include_padding": "avg_p",
    "across_channels": "ACROSS",
    "within_channel": "WITHIN",
    "accurate": "SOFTMAX",
    "accurate_inf_as_zero": "softmax_accurate_inf_as_zero",
    "log": "LOGSOFTMAX",
    "unidirectional_left2right": "left2right",
    "unidirectional_right2left": "right2left",
    "bidirectional_concat": "concat",
    "bidirectional_sum": "sum",
}
_ELTWISE = """abs clip clip_v2 clip_v2_dst elu elu_dst exp exp_dst gelu_erf gelu_tanh hardsigmoid
    hardswish linear log logistic logistic_dst mish pow relu relu_dst round soft_relu sqrt sqrt_dst
    square swish tanh tanh_dst"""
# Nothing from a log may add an option or a line of its own to a batch file.
_SAFE = re.compile(r"-?[0-9A-Za-z][\w:.+]*(?:e-\d+)?", re.ASCII)
_SAFE_POST_OPS = re.compile(r"[A-Za-z][\w:.+-]*", re.ASCII)


def write_benchdnn(profile: ProfileData, folder: Path) -> list[Path]:
    calls = profile.primitives[profile.primitives["library"] == "onednn"]
    totals = calls.groupby(list(LibraryCall.__struct_fields__))[["calls", "total_ms"]].sum()
    files: dict[str, list[str]] = defaultdict(list)
    skipped = 0
    fields: Any
    for fields, row in totals.sort_values("total_ms", ascending=False).iterrows():
        if case := benchdnn_case(LibraryCall(*fields)):
            files[case[0]] += [f"# {row['calls']:.0f} calls, {row['total_ms']:.6g} ms", case[1]]
        else:
            skipped += 1
    if not files:
        raise DlprofError("Cannot write benchdnn files: the profile has no oneDNN call it can run.")
    try:
        folder.mkdir(exist_ok=True)
    except OSError as error:
        raise DlprofError(f"Cannot make the folder {folder}: {error.strerror}.") from error
    contents = {}
    for driver, lines in files.items():
        header = [
            f"# benchdnn --{driver} --mode=P --batch={driver}.txt",
            "# Needs oneDNN 3.8 or later.",
        ]
        if skipped:
            header.append(f"# {skipped} primitives of this profile are in no file: no driver fits.")
        contents[folder / f"{driver}.txt"] = "\n".join([*header, *lines, ""]).encode()
    write_files(contents, unnamed=contents)
    return list(contents)


def benchdnn_case(call: LibraryCall) -> tuple[str, str] | None:
    """The driver, and its arguments joined by spaces (none holds one). None if no driver fits."""
    if base_kind(call.kind) not in _DRIVERS:
        return None
    driver, wanted = _DRIVERS[base_kind(call.kind)]
    options = {
        option: _of_operands(call, option, names) if names else _setting(call, driver, option)
        for option, names in wanted.items()
    }
    if options.get("bia-dt") == "f32" and options.get("dir") in _WITH_BIAS:
        options |= {"dir": _WITH_BIAS[str(options["dir"])], "bia-dt": None}
    if driver == "rnn":
        options |= _recurrence_options(call)
    if call.engine != "cpu":
        options = {"engine": call.engine, **options}
    if mode := re.search(r"attr-fpmath:([\w:]+)", call.attributes):
        options["attr-fpmath"] = mode[1]
    if mask := re.search(r"\bbia\S+_mask(\d+)", call.descriptors):
        options["bia_mask"] = mask[1]
    problem = _problem(call, driver)
    if not all(_SAFE.fullmatch(value) for value in options.values() if value):
        return None
    if not _SAFE.fullmatch(problem) or problem.startswith("-"):
        return None
    if call.post_ops:
        if not _SAFE_POST_OPS.fullmatch(call.post_ops):
            return None
        options["attr-post-ops"] = re.sub(r"\bbinary_", "", _renamed(call.post_ops))
    used = re.findall(r"\beltwise_\w+", f"{call.auxiliary} {call.post_ops}")
    if not {_renamed(name) for name in used} <= set(_ELTWISE.split()):
        # oneDNN 3 dropped some, such as bounded_relu.
        return None
    if driver in ("matmul", "reorder"):
        options |= _strides(call, wanted)
    flags = [f"--{option}={value}" for option, value in options.items() if value]
    return driver, " ".join(["--reset", "--allow-enum-tags-only=0", *flags, problem])


def _renamed(text: str) -> str:
    """With benchdnn's names for element-wise algorithms."""
    text = re.sub(r"\beltwise_gelu\b", "gelu_tanh", text)
    return re.sub(r"\beltwise_", "", text).replace("_use_dst_for_bwd", "_dst")


def _strides(call: LibraryCall, wanted: dict[str, str]) -> dict[str, str | None]:
    """benchdnn takes a tensor's strides or its tag, never both. Blocked layouts need the tag."""
    by_name = _by_name(call)
    strides = {
        option: one.strides if (one := by_name.get(name)) and one.layout.islower() else ""
        for option, name in wanted.items()
        if option.endswith("tag")
    }
    replaced = [option for option, steps in strides.items() if steps]
    return {**dict.fromkeys(replaced), "strides": ":".join(strides.values())} if replaced else {}


def _recurrence_options(call: LibraryCall) -> dict[str, str | None]:
    by_name = _by_name(call)
    types = [by_name[name].dtype for name in ("src_layer", "bias") if name in by_name]
    is_strided = any(one.strides for name, one in by_name.items() if name.startswith("src_"))
    return {
        **({"cfg": "bf16f32"} if types == ["bf16", "f32"] else {}),
        "trivial-strides": "false" if is_strided else "true",
        "with-projection": "true" if "wei_proj" in by_name else None,
        "with-peephole": "true" if "wei_peephole" in by_name else None,
        "flags": _setting(call, "rnn", "flags"),
    }


def _by_name(call: LibraryCall) -> dict[str, Operand]:
    by_name: dict[str, Operand] = {}
    for operand in call.operands:
        name = operand.name.removeprefix("diff_")
        by_name.setdefault(
            {"data": "src", "diff": "src", "weights": "wei"}.get(name, name), operand
        )
    if "src" in by_name:
        by_name.setdefault("dst", by_name["src"])
    return by_name


def _of_operands(call: LibraryCall, option: str, names: str) -> str | None:
    by_name = _by_name(call)
    if option == "wtag" and "wei" in by_name and by_name["wei"].is_compensated:
        return "any"
    if option == "bia-dt" and "bia" in by_name:
        # The earliest logs name no types.
        return by_name["bia"].dtype or "f32"
    if names == "all":
        chosen = [operand for operand in call.operands if operand.name == "src"]
    elif all(name in by_name for name in names.split(":")):
        chosen = [by_name[name] for name in names.split(":")]
    else:
        return None
    values = [one.layout if option.endswith("tag") else one.dtype for one in chosen]
    return ":".join(map(str, values)) if all(values) else None


def _setting(call: LibraryCall, driver: str, option: str) -> str | None:
    if option in ("dir", "prop"):
        direction = _DIRECTIONS.get(call.propagation)
        return "BWD_D" if direction == "BWD_DW" and driver in ("eltwise", "lrn") else direction
    if (option, call.kind) == ("alg", "logsoftmax"):
        return "LOGSOFTMAX"
    match = re.search(rf"\b{option}(?:_size)?:(\S+)", call.auxiliary)
    if match is None or match[1] == "undef" or (option == "flags" and not match[1].isalpha()):
        return None
    value = match[1].partition(":")[0]
    if value.startswith("eltwise_"):
        value = _renamed(value)
    else:
        value = value.removeprefix(f"{base_kind(call.kind)}_")
        value = _SPELLINGS.get(value, value)
    if option == "flags":
        return value.replace("S", "CH")
    return value.upper() if driver in ("rnn", "binary") and option != "direction" else value


def _problem(call: LibraryCall, driver: str) -> str:
    problem = call.problem.partition(" ")[0]
    sizes = dict(re.findall(r"([a-z]+)(\d+)", problem)) if problem[:1].isalpha() else {}
    if driver == "matmul" and {"m", "n", "k"} <= sizes.keys():
        batch = f"{sizes['b']}x" if "b" in sizes else ""
        return f"{batch}{sizes['m']}x{sizes['k']}:{batch}{sizes['k']}x{sizes['n']}"
    if driver in ("eltwise", "softmax") and sizes:
        return "x".join(sizes.values())
    return problem
