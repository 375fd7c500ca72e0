"""How fast logs and traces are read.

python -m benchmarks.reading logs
python -m benchmarks.reading traces [TRACE...]

For traces, set HTA_PYTHON to a Python that has HolisticTraceAnalysis. With no TRACE, two are made
here, one ten times the other.
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import dlprof_jupyter as dl

ROUNDS = 5
TRAIN = """
import sys, torch
from benchmarks.workloads import build
workload, steps = build(sys.argv[1]), int(sys.argv[2])
if len(sys.argv) == 3:
    for _ in range(steps): workload.step()
else:
    with torch.profiler.profile(record_shapes=True) as profiler:
        for step in range(steps):
            with torch.profiler.record_function(f"ProfilerStep#{step}"): workload.step()
    profiler.export_chrome_trace(sys.argv[3])
"""
# Imports are outside the timing, and their memory is counted on both sides.
TIMED = """
import sys, time
{imports}
started = time.perf_counter()
{load}
seconds = time.perf_counter() - started
peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM"))
print([seconds, int(peak.split()[1]) / 1024])
"""
OURS = TIMED.format(imports="from dlprof_jupyter import load", load="load(sys.argv[1])")
HTA = TIMED.format(
    imports="import os; from hta.common.trace import Trace",
    load="folder, name = os.path.split(sys.argv[1])\n"
    "Trace(trace_files={0: name}, trace_dir=folder).load_traces(use_multiprocessing=False)",
)


def timed(python: str, script: str, path: Path) -> list[float]:
    done = subprocess.run([python, "-c", script, path.resolve()], capture_output=True, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def real_log(workload: str, variables: dict[str, str]) -> bytes:
    command = [sys.executable, "-c", TRAIN, workload, "6"]
    return subprocess.run(command, env=os.environ | variables, capture_output=True).stdout


def write_repeated(path: Path, text: bytes, size: int) -> None:
    with path.open("wb") as file:
        for _ in range(size // len(text)):
            file.write(text)


def split_only(path: Path) -> None:
    with path.open() as file:
        for line in file:
            line.split(",")


def logs(folder: Path) -> None:
    onednn = {"ONEDNN_VERBOSE": "1"}
    cases = {
        "oneDNN, ResNet-50": real_log("resnet50", onednn),
        "with timestamps": real_log("resnet50", onednn | {"ONEDNN_VERBOSE_TIMESTAMP": "1"}),
        "MKL and oneDNN, BERT": real_log("bert", onednn | {"MKL_VERBOSE": "1"}),
    }
    path = folder / "log"
    for name, text in cases.items():
        write_repeated(path, text, 200 << 20)
        ratios = []
        for _ in range(ROUNDS):
            seconds = []
            for read in (split_only, dl.load):
                started = time.perf_counter()
                read(path)
                seconds.append(time.perf_counter() - started)
            ratios.append(seconds[1] / seconds[0])
        write_repeated(path, text, 1 << 30)
        seconds_for_1_gb, peak = timed(sys.executable, OURS, path)
        print(
            f"{name}: {statistics.median(ratios):.2f}x the bare loop; "
            f"1 GB in {seconds_for_1_gb:.1f} s and {peak:.0f} MB"
        )


def traces(folder: Path, given: list[Path]) -> None:
    if not given:
        given = [folder / "30-steps.json", folder / "300-steps.json"]
        for path in given:
            steps = path.name.partition("-")[0]
            command = [sys.executable, "-c", TRAIN, "tiny_mlp", steps, path]
            subprocess.run(command, check=True, capture_output=True)
    hta = shutil.which(os.environ.get("HTA_PYTHON", ""))
    for path in given:
        ours, theirs = [], []
        for _ in range(3):
            ours.append(timed(sys.executable, OURS, path))
            theirs += [timed(hta, HTA, path)] if hta else []
        seconds, peak = map(statistics.median, zip(*ours, strict=True))
        line = f"{path.name}: {seconds:.2f} s, {peak:.0f} MB"
        if theirs:
            gain = statistics.median(b[0] / a[0] for a, b in zip(ours, theirs, strict=True))
            seconds, peak = map(statistics.median, zip(*theirs, strict=True))
            line += f"; HolisticTraceAnalysis {seconds:.2f} s, {peak:.0f} MB; {gain:.1f}x"
        print(line, flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        if sys.argv[1:2] == ["logs"]:
            logs(Path(scratch))
        elif sys.argv[1:2] == ["traces"]:
            traces(Path(scratch), [Path(name) for name in sys.argv[2:]])
        else:
            sys.exit(__doc__)
