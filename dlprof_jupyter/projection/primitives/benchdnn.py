"""Times a primitive with oneDNN's own benchmark, for those who have built it."""

import math
import os
import re
import shutil
import subprocess

from dlprof_jupyter.analysis.library_calls import LibraryCall
from dlprof_jupyter.formats.benchdnn import benchdnn_case

_TEMPLATE = "replayed,%-time%,%impl%"
_RESULT = re.compile(r"^replayed,(\d+\.?\d*(?:e[-+]?\d+)?),(.*)$", re.MULTILINE)
# The bounds that benchdnn accepts for --max-ms-per-prb.
_SHORTEST_MS, _LONGEST_MS = 10, 60_000
_GRACE_SECONDS = 20


def time_with_benchdnn(call: LibraryCall, seconds: float, threads: int) -> tuple[float, str] | None:
    """The shortest time in ms and the implementation; None if benchdnn is missing or fails."""
    program = shutil.which(os.environ.get("DLPROF_BENCHDNN") or "benchdnn")
    case = benchdnn_case(call) if program and call.library == "onednn" else None
    if program is None or case is None:
        return None
    driver, arguments = case
    # Options apply to the problems that follow them, and --reset would undo earlier ones.
    *options, problem = (word for word in arguments.split() if word != "--reset")
    ms = min(max(round(1e3 * seconds), _SHORTEST_MS), _LONGEST_MS)
    timing = ["--mode=P", f"--max-ms-per-prb={ms}", f"--perf-template={_TEMPLATE}"]
    try:
        finished = subprocess.run(
            [program, f"--{driver}", *timing, *options, problem],
            env=os.environ | {"OMP_NUM_THREADS": str(threads)},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=seconds + _GRACE_SECONDS,
            check=True,
        )
    except (OSError, subprocess.SubprocessError):
        return None
    results = _RESULT.findall(finished.stdout)
    # A problem that was skipped is reported with a time of zero.
    if len(results) != 1 or not 0 < float(results[0][0]) < math.inf:
        return None
    return float(results[0][0]), results[0][1].strip()
