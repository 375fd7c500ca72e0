"""Does a full profile agree with torch.profiler, and leave the results unchanged?

python -m benchmarks.fidelity [WORKLOAD...]
"""

import sys
from collections import Counter
from contextlib import AbstractContextManager, nullcontext

import torch

import dlprof_jupyter as dl
from benchmarks.workloads import WORKLOADS, build


def train(name: str, profiler: AbstractContextManager[object]) -> list[torch.Tensor]:
    workload = build(name)
    with profiler:
        losses = [workload.step() for _ in range(2)]
    return [*losses, *workload.model.state_dict().values()]


def tied_share(profile: dl.Profile, library: str) -> str:
    calls = profile.primitives.query("library == @library")
    if calls.empty:
        return "no calls"
    return f"{calls['total_ms'][calls['op'].notna()].sum() / calls['total_ms'].sum():.2%}"


def main(names: list[str]) -> None:
    print("| Workload | Operator calls | Counts that differ | oneDNN tied | MKL tied | Results |")
    print("| --- | --- | --- | --- | --- | --- |")
    for name in names:
        plain = train(name, nullcontext())
        recording = dl.record(full=True)
        identical = all(map(torch.equal, plain, train(name, recording)))
        reference = torch.profiler.profile(record_shapes=True)
        train(name, reference)
        profile = recording.profile
        ours = Counter(profile.ops.groupby("name")["calls"].sum().to_dict())
        theirs = Counter({row.key: row.count for row in reference.key_averages()})
        differing = (ours - theirs) | (theirs - ours)
        print(
            f"| {name} | {ours.total():,} | {dict(differing) or 'none'} "
            f"| {tied_share(profile, 'onednn')} | {tied_share(profile, 'mkl')} "
            f"| {'bit-identical' if identical else 'DIFFERENT'} |",
            flush=True,
        )


if __name__ == "__main__":
    main(sys.argv[1:] or list(WORKLOADS))
