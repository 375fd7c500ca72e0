"""Lists the findings raised on each workload, so that false alarms can be judged.

python -m benchmarks.findings [--inference] [--corpus FOLDER] [WORKLOAD ...]
"""

import argparse
import time
from pathlib import Path

import torch

import dlprof_jupyter as dl
from benchmarks import workloads


def profile_of(name: str, steps: int, inference: bool) -> dl.Profile:
    workload = workloads.build(name)
    model = workload.model
    model.train(not inference)
    with dl.record(name) as recording, torch.inference_mode(inference):
        for _ in range(steps):
            workload.loss() if inference else workload.step()
    return recording.profile


def report(name: str, profile: dl.Profile, evidence: bool) -> None:
    started = time.perf_counter()
    found = profile.findings
    print(f"{name}: {len(found)} found in {1000 * (time.perf_counter() - started):.0f} ms")
    whole = profile.primitives["total_ms"].sum() if profile.source == "log" else profile.wall_ms
    for finding in found:
        print(f"  {finding.id:24}{finding.saving_ms / whole:6.1%}  {finding.module or ''}")
        if evidence:
            print(f"      {finding.evidence}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="WORKLOAD")
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--inference", action="store_true", help="in eval mode, without autograd")
    parser.add_argument("--evidence", action="store_true")
    parser.add_argument("--corpus", type=Path, help="a folder of logs and traces to judge instead")
    options = parser.parse_args()
    if options.corpus:
        for path in sorted([*options.corpus.rglob("*.log"), *options.corpus.rglob("*.json.gz")]):
            report(path.name, dl.load(path), options.evidence)
        return
    for name in options.names or workloads.WORKLOADS:
        report(name, profile_of(name, options.steps, options.inference), options.evidence)


if __name__ == "__main__":
    main()
