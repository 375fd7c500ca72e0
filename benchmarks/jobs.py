"""Whole cells, made faster with %%dlprof, its advice and %%dlopt, and timed in turns.

python -m benchmarks.jobs [--budget SECONDS] [--rounds N] [JOB...]

It needs the `benchmarks` extra, and downloads its models from Hugging Face.
"""

import argparse
import re
import statistics
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from benchmarks.kernel import PlainKernel
from benchmarks.real_jobs import COMMON, JOBS, Job
from dlprof_jupyter.torch_compat.onednn import only_converts_bf16, takes_bf16

# Their code is all comments, since it changes more than speed. A user may accept these.
ACCEPTED = ("padding",)


class Stage(NamedTuple):
    whole: float
    """The speed-up over the cell as it was."""
    claim_error: float


def advice_taken(kernel: PlainKernel, job: Job) -> tuple[list[str], str]:
    """The code to paste, and the cell after the edits that were advised."""
    kernel.must_run(f"%%dlprof -o found\n{job.cell}")
    findings = kernel.value("[(f.id, f.remedy, f.code) for f in found.findings]")
    pasted, cell = [], job.cell
    for name, remedy, code in findings:
        runs = any(line and not line.startswith("#") for line in code.splitlines())
        if runs and not remedy:
            pasted.append(code)
        elif name in ACCEPTED and "stands for" not in code:
            pasted.append(re.sub(r"(?m)^# ?", "", code.partition("\n\n")[2]))
        for finding, old, new in job.edits:
            cell = cell.replace(old, new) if finding == name else cell
    print("Findings:", ", ".join(name for name, *_ in findings), flush=True)
    return pasted, cell


def in_turns(sides: list[tuple[PlainKernel, str]], rounds: int) -> list[float]:
    """The median seconds of each, scaled so that the ratios are medians over the rounds."""
    times = []
    for turn in range(rounds):
        took = {side: side[0].must_run(side[1]) for side in sides[:: -1 if turn % 2 else 1]}
        times.append([took[side] for side in sides])
    first = statistics.median(one[0] for one in times)
    return [first * statistics.median(one[n] / one[0] for one in times) for n in range(len(sides))]


def optimized(kernel: PlainKernel, cell: str, options: str) -> float:
    took = kernel.must_run(f"%%dlopt -o result {options}\n{cell}")
    print(kernel.value("str(result)"), f"Searched for {took:.0f} s.", sep="\n", flush=True)
    kernel.must_run(cell)
    return float(kernel.value("float(result.speedup)"))


def stages_of(job: Job, budget: float, rounds: int) -> tuple[Stage, Stage]:
    """In float32, and with lower precision allowed."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:

        def started(name: str, *codes: str) -> PlainKernel:
            kernel = stack.enter_context(PlainKernel(Path(folder, name)))
            for code in (COMMON, job.setup, *codes):
                kernel.must_run(code)
            return kernel

        original = started("original")
        pasted, cell = advice_taken(original, job)
        is_advised = bool(pasted) or cell != job.cell
        advised = started("advised", *pasted, cell) if is_advised else original
        ours = started("ours", *pasted)

        claim = optimized(ours, cell, f"--budget {budget}")
        sides = list(dict.fromkeys([(original, job.cell), (advised, cell), (ours, cell)]))
        *before, after = in_turns(sides, rounds)
        exact = Stage(before[0] / after, claim * after / before[-1] - 1)
        by_advice = before[0] / before[-1]
        print(f"Before {before[0]:.1f} s; advice {by_advice:.2f}x; float32 {exact}", flush=True)
        if job.trains and (not takes_bf16() or only_converts_bf16()):
            return exact, exact

        claim = optimized(ours, cell, f"--budget {budget} --allow bf16 int8 --quality quality")
        before_s, after_s = in_turns(sides[-2:], rounds)
        lossy = Stage(by_advice * before_s / after_s, claim * after_s / before_s - 1)
        print(f"Lower precision {lossy}", flush=True)
        return exact, lossy


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budget", type=float, default=300)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("names", nargs="*", default=list(JOBS))
    options, rows = parser.parse_args(), []
    for name in options.names:
        print(f"\n== {name}", flush=True)
        rows.append(stages_of(JOBS[name], options.budget, options.rounds))
    for title, stages in zip(("Float32", "Lower precision"), zip(*rows, strict=True), strict=True):
        gains = [one.whole for one in stages]
        print(
            f"{title}: geometric mean {statistics.geometric_mean(gains):.2f}x, least "
            f"{min(gains):.2f}x; claims off by {max(abs(one.claim_error) for one in stages):.0%}"
        )


if __name__ == "__main__":
    main()
