"""One line of oneDNN or MKL verbose output, of any generation."""

import re
from functools import lru_cache
from typing import NamedTuple

from dlprof_jupyter.analysis.library_calls import LibraryCall

MARKER = re.compile(r"(?:mkldnn|dnnl|onednn|onednn_graph)_verbose,|MKL_VERBOSE ")
MS_PER_UNIT = {"ns": 1e-6, "us": 1e-3, "ms": 1.0, "s": 1e3}

_NUMBER = r"[0-9]{1,18}(?:\.[0-9]{0,18})?(?:[eE][-+]?0?[0-9]{1,2})?"
_TIME = re.compile(_NUMBER)
_ONEDNN_START = re.compile(
    rf"(\w+)_verbose,(?:v\d+,)?(?:({_NUMBER}),)?(?:(primitive|graph|ukernel|common),)?([^,]*),?"
)
_ONEDNN_TIMED = re.compile(r"exec$|create$|create:\w*cache_(?:hit|miss)$")
_MKL_CALL = re.compile(
    rf"MKL_VERBOSE (\w+)\((.*)\) ({_NUMBER})(ns|us|ms|s)\b(?:.*TID:(\d{{1,9}}))?"
)
_MKL_CALL_START = re.compile(r"MKL_VERBOSE [A-Z][A-Z0-9_]+(?:\(|$)")
_POINTER = re.compile(r"0x[0-9a-f]+|[0-9A-F]{16}|\(nil\)")
_MKL_VERSION = re.compile(r"MKL (\d{4}\S*(?: Update \d+)?)")
_ONEDNN_FACTS = {
    "onednn": re.compile(r",info,[^,]*(?:DNN|DNNL) v(\d[\w.]*)"),
    "isa": re.compile(r",info,(?:cpu,isa:|Detected ISA is |[^,]*\(Git Hash \w*\),)(.+)"),
    "intra_threads": re.compile(r",info,cpu,runtime:\w+,nthr:(\d{1,6})$"),
}


class Timed(NamedTuple):
    """A timed line. `operation` is exec, graph, cache_hit or cache_miss."""

    operation: str
    call: LibraryCall
    ms: float
    start_ms: float | None = None
    worker: int = 0
    """MKL's thread number: above 0 the call ran beside the calling thread."""


class DamagedLine(Exception):
    """The line starts like a timed call, but is cut or altered."""


def parse(text: str) -> Timed | None:
    """Read text that starts at a marker. None for lines that time nothing, such as headers."""
    return _parse_mkl(text) if text.startswith("MKL") else _parse_onednn(text)


def header_facts(text: str) -> dict[str, str | int]:
    """What a header line says, under the names that `Environment` uses."""
    if text.startswith("MKL"):
        version = _MKL_VERSION.search(text)
        return {"mkl": version[1]} if version else {}
    found = {name: pattern.search(text) for name, pattern in _ONEDNN_FACTS.items()}
    return {
        name: int(match[1]) if name == "intra_threads" else match[1]
        for name, match in found.items()
        if match
    }


def _parse_onednn(text: str) -> Timed | None:
    start = _ONEDNN_START.match(text)
    if start is None:
        return None
    generation, timestamp, component, operation = start.groups()
    if not _ONEDNN_TIMED.match(operation):
        if start.end() == len(text) and "exec".startswith(operation):
            raise DamagedLine
        return None
    fields, _, time = text[start.end() :].rpartition(",")
    if not _TIME.fullmatch(time):
        raise DamagedLine
    if component == "graph" or generation == "onednn_graph":
        operation, call = "graph", _partition(fields)
    else:
        call = _primitive(generation, fields)
        if operation != "exec":
            operation = "cache_hit" if operation.endswith("hit") else "cache_miss"
    # Some releases print a timestamp rounded to six digits, which places nothing.
    placed = timestamp and "e" not in timestamp
    return Timed(operation, call, float(time), float(timestamp) if placed else None)


@lru_cache(maxsize=8192)
def _primitive(generation: str, text: str) -> LibraryCall:
    fields = text.split(",")
    engine = fields.pop(0) if fields[0].startswith(("cpu", "gpu")) else "cpu"
    if len(fields) == 6 and fields[0] == "gemm_api":
        fields.insert(5, "")
    elif len(fields) == 6 and generation == "mkldnn":
        fields.insert(4, "")
    elif fields[0] in ("brgemm", "transform") and fields[3:] == [""]:
        # A microkernel describes itself only if the log was on when it was made.
        fields += ["", "", ""]
    if len(fields) != 7 or not fields[0] or "..." in text:
        raise DamagedLine
    kind, implementation, propagation, descriptors, attributes, auxiliary, problem = (
        field.strip() for field in fields
    )
    return LibraryCall(
        "onednn",
        kind,
        implementation,
        problem,
        propagation or "undef",
        descriptors,
        attributes,
        auxiliary,
        engine,
    )


def _partition(text: str) -> LibraryCall:
    fields = text.split(",")
    if len(fields) < 4:
        raise DamagedLine
    return LibraryCall("onednn", fields[2], problem=fields[3], engine=fields[0])


def _parse_mkl(text: str) -> Timed | None:
    match = _MKL_CALL.match(text)
    if match is None:
        if _MKL_CALL_START.match(text):
            raise DamagedLine
        return None
    routine, arguments, time, unit, worker = match.groups()
    call = _routine(routine, arguments)
    return Timed("exec", call, float(time) * MS_PER_UNIT[unit], worker=int(worker or 0))


@lru_cache(maxsize=8192)
def _routine(routine: str, arguments: str) -> LibraryCall:
    name = routine.upper()
    kind = name.lower() if name.startswith(("FFT", "GEMM")) else name[1:].lower() or name.lower()
    fields = [field for field in arguments.split(",") if not _POINTER.search(field)]
    letters = "".join(field for field in fields if len(field) == 1 and field.isalpha()).upper()
    sizes = [field for field in fields if field.isdigit()]
    if kind == "fft":
        problem = arguments.partition(",")[0]
    elif kind.startswith(("gemm", "gemv", "dot")):
        names = {"gemm": "mnk", "gemv": "mn"}.get(kind[:4], "n")
        problem = "".join(key + size for key, size in zip(names, sizes, strict=False))
        if kind.endswith("strided") and sizes:
            problem = f"b{sizes[-1]}{problem}"
    else:
        problem = "x".join(sizes)
    return LibraryCall("mkl", kind, name, problem, auxiliary=f"trans:{letters}" if letters else "")
