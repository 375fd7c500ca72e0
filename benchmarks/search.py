"""The thread search against an exhaustive sweep: on simulated machines, and on this one.

python -m benchmarks.search [simulated] [real] [--quick]
"""

import argparse
import statistics

import torch

import dlprof_jupyter as dl
from benchmarks.simulated_machines import MACHINES, SHAPES, claims_among_equals, outcomes, simulate
from dlprof_jupyter.machine.topology import read_topology
from dlprof_jupyter.trials.timing import block_ms


def simulated(runs: int) -> None:
    print("Simulated. Distance from the optimum of the setting left in force.\n")
    everything = []
    print("| Machine | Curve | Mean | Runs within 3% | Most trials, of the sweep's |")
    print("| --- | --- | --- | --- | --- |")
    for name, machine in MACHINES.items():
        for shape in SHAPES:
            regrets, shares, _ = zip(*outcomes(machine, shape, runs), strict=True)
            everything += regrets
            within = statistics.fmean(regret <= 0.03 for regret in regrets)
            mean = statistics.fmean(regrets)
            print(f"| {name} | {shape} | {mean:.1%} | {within:.0%} | {max(shares):.0%} |")
    within = statistics.fmean(regret <= 0.03 for regret in everything)
    print(f"\nIn all: {statistics.fmean(everything):.1%} on average, {within:.1%} within 3%.")
    print("\nSimulated. Winners claimed when all settings are equal.\n")
    claims = [claims_among_equals(2, seed) for seed in range(10 * runs)]
    print(f"- two candidates: {statistics.fmean(claims):.1%} of {len(claims)}")
    for name, machine in MACHINES.items():
        claims = [simulate(machine, lambda _: 1.0, seed).claimed for seed in range(5 * runs)]
        print(f"- {name}: {statistics.fmean(claims):.1%} of {len(claims)}")


def real(names: list[str], budget: float, rounds: int) -> None:
    from benchmarks import workloads

    print("\n| Workload | Chosen | Sweep's best | Distance, measured |\n| --- | --- | --- | --- |")
    default = torch.get_num_threads()
    for name in names:
        step = workloads.build(name).step
        chosen = dl.tune(step, budget=budget).intra
        times = {
            count: [] for count in range(1, max(default, read_topology().hardware_threads) + 1)
        }
        for count in list(times) * rounds:
            torch.set_num_threads(count)
            step()
            times[count].append(block_ms(step, 0.2))
        torch.set_num_threads(default)
        ms = {count: statistics.median(blocks) for count, blocks in times.items()}
        best = min(ms, key=ms.get)
        print(f"| {name} | {chosen} | {best} | {ms[chosen] / ms[best] - 1:.1%} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["simulated", "real"])
    parser.add_argument("--quick", action="store_true")
    arguments = parser.parse_args()
    if "simulated" in arguments.parts:
        simulated(30 if arguments.quick else 100)
    if "real" in arguments.parts and arguments.quick:
        real(["tiny_mlp"], budget=20, rounds=2)
    elif "real" in arguments.parts:
        real(["tiny_mlp", "dlrm", "lstm", "inception"], budget=25, rounds=15)
