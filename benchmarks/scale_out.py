"""Scale-out against real runs: `python -m benchmarks.scale_out PART`. Needs two idle cores.

ddp          a two-rank step, predicted from a one-rank profile and the collective fit
collectives  the fit, on message sizes that it was not given
table        the scaling model on a published table, one cell left out at a time; nothing is timed
sharding     the chosen placement against the best candidate, on random sets of skewed tables
"""

import argparse
from statistics import fmean, geometric_mean, median

import numpy as np
import pandas as pd
from torch import distributed

import dlprof_jupyter as dl
from dlprof_jupyter.distributed.job import run_on_ranks
from dlprof_jupyter.distributed.layouts import Layout
from dlprof_jupyter.distributed.lookups_on_ranks import calibrate, time_placements
from dlprof_jupyter.distributed.network import (
    KINDS,
    SIZES,
    cpus_for,
    measure_network,
    network_here,
)
from dlprof_jupyter.distributed.on_ranks import block_of, profile_of, put_under_ddp
from dlprof_jupyter.distributed.placements import Placement, Placer
from dlprof_jupyter.distributed.scaling_model import fit_scaling
from dlprof_jupyter.distributed.sharding_plan import best_plan
from dlprof_jupyter.distributed.table_costs import EmbeddingTable, skewed_table
from dlprof_jupyter.simulation.collectives import Network, fit_curves
from dlprof_jupyter.trials.worker import Worker

# Fu et al., "Deep Learning Models on CPUs: A Methodology for Efficient Training" (2023):
# normalised throughput by threads for each worker, on 1, 2, 4, 8 and 16 workers.
PUBLISHED = {
    7: (1.00, 2.00, 3.82, 7.04, 11.87),
    14: (1.86, 3.70, 6.80, 11.59),
    28: (3.27, 6.51, 11.20),
    56: (5.11, 10.18),
}
TIMEOUT = 900
ROUND_MS = 1500
BATCH, WIDTHS, MOST_POOLING = 1024, (16, 32, 64, 128), 64


def alone_then_together(name: str, rounds: int) -> list[tuple[dl.Profile | None, float]]:
    """On both ranks. A profile of rank 0 alone and a real DDP step take turns, against drift."""
    from benchmarks import workloads

    is_first = distributed.get_rank() == 0
    together, alone = workloads.build(name), workloads.build(name) if is_first else None
    put_under_ddp(together.model, has_unused=False)
    # DDP rebuilds its buckets in the second step.
    steps = max(2, round(ROUND_MS / min(block_of(together.step, 1) for _ in range(2))))
    if alone:
        alone.step()
    return [
        (profile_of(alone.step, min(steps, 9)) if alone else None, block_of(together.step, steps))
        for _ in range(rounds)
    ]


def ddp(options: argparse.Namespace) -> None:
    network, rows = measure_network(2, options.seconds), {}
    print(network)
    print(f"Share of a collective's time taken from computing: {network._host_share:.2f}")
    print(f"Beside another rank, products take {network._compute_slowdown:.2f}x as long", end=" ")
    print(f"and passes over memory {network._memory_slowdown:.2f}x")
    for name in options.models:
        rounds = run_on_ranks(alone_then_together, (name, options.rounds), cpus_for(2), TIMEOUT)[0]
        figures = []
        for profile, real in rounds:
            recorded = profile.steps["step"][~profile.steps["warmup"]]
            runs = [dl.simulate(profile, step=n, ranks=2, network=network) for n in recorded]
            predicted = median(run.step_ms for run in runs)
            figures.append((median(run.measured_ms for run in runs), predicted, real))
        one, predicted, real = np.array(figures).T
        errors = 100 * (predicted / real - 1)
        rows[name] = {
            "one rank ms": median(one),
            "predicted ms": median(predicted),
            "real ms": median(real),
            "error %": median(errors),
            "lowest": errors.min(),
            "highest": errors.max(),
            "one rank as the guess %": median(100 * (one / real - 1)),
        }
    show(pd.DataFrame.from_dict(rows, orient="index"))


def collectives(options: argparse.Namespace) -> None:
    left_out = [int(size * 2**0.5) // 8 * 8 for size in SIZES[1:-1]]
    arguments = 3 * options.seconds, [*SIZES, *left_out], ()
    samples = run_on_ranks(network_here, arguments, cpus_for(2), TIMEOUT)[0]._samples
    network = Network(2, fit_curves(one for one in samples if one[1] not in left_out))
    print(network)
    rows = {}
    for kind in KINDS:
        errors = {
            size: 100 * abs(network.ms(kind, size) / ms - 1)
            for name, size, ms in samples
            if name == kind and size in left_out
        }
        rows[kind] = {
            "sizes left out": len(errors),
            "geometric mean %": geometric_mean(errors.values()),
            "mean %": fmean(errors.values()),
            "worst %": max(errors.values()),
            "at bytes": max(errors, key=errors.get),
        }
    show(pd.DataFrame.from_dict(rows, orient="index"))


def cells_left_out() -> pd.DataFrame:
    """An inner cell lies between two others, in its row or its column."""
    cells = {
        Layout(1 << power, threads): throughput
        for threads, row in PUBLISHED.items()
        for power, throughput in enumerate(row)
    }
    rows = []
    for layout, published in cells.items():
        ranks, threads = layout
        others = {one: one.ranks / value for one, value in cells.items() if one != layout}
        fitted = ranks / fit_scaling(others).step_ms(ranks, threads)
        in_row = {(ranks / 2, threads), (ranks * 2, threads)} <= cells.keys()
        in_column = {(ranks, threads / 2), (ranks, threads * 2)} <= cells.keys()
        rows.append(
            (*layout, in_row or in_column, published, fitted, 100 * (fitted / published - 1))
        )
    return pd.DataFrame(rows, columns=["ranks", "threads", "inner", "published", "fitted", "error"])


def table(_: argparse.Namespace) -> None:
    cells = cells_left_out()
    show(cells)
    errors = cells["error"].abs()
    print(f"Worst error: {errors[cells['inner']].max():.1f}% inner, {errors.max():.1f}% of all")


def random_tables(seed: int) -> list[EmbeddingTable]:
    """0.7 to 1.3 times 13 tables for each rank, as published; sizes and lookups are log-uniform."""
    random = np.random.default_rng([1, seed])
    return [
        skewed_table(
            random,
            rows=int(10 ** random.uniform(3, 5.7)),
            width=int(random.choice(WIDTHS)),
            batch=BATCH,
            pooling=round(MOST_POOLING ** random.random()),
            skew=random.uniform(1, 6),
        )
        for _ in range(round(26 * random.uniform(0.7, 1.3)))
    ]


def time_sets(candidates: list[list[Placement]], rounds: int) -> list[list[float]]:
    return [
        time_placements(random_tables(seed), placements, rounds, all_at_once=True)
        for seed, placements in enumerate(candidates)
    ]


def sharding(options: argparse.Namespace) -> None:
    """As `plan_sharding` and `measure`, but with one calibration and one job for all the sets."""
    network, plans = measure_network(2, options.seconds), []
    with Worker() as worker:
        model = worker.call(calibrate, BATCH, WIDTHS, MOST_POOLING, timeout=TIMEOUT)
    for tables in map(random_tables, range(options.sets)):
        # The tables fill 80% of the two ranks' memory.
        sizes = [one.bytes for one in tables]
        limits = [max(sum(sizes) / 2 / 0.8, *sizes)] * 2
        plan = best_plan(Placer(tables, model.times(tables), limits, network), tables, 2, [])
        plans.append(plan.table[plan.table["fits"]])
    arguments = [list(plan["placement"]) for plan in plans], 2 * options.rounds + 1
    measured = run_on_ranks(time_sets, arguments, cpus_for(2), TIMEOUT)[0]
    rows = pd.DataFrame(
        {
            "chosen": plan["name"].iloc[0],
            "projected ms": plan["projected_ms"].iloc[0],
            "measured ms": times[0],
            "best": plan["name"].iloc[np.argmin(times)],
            "over the best %": 100 * (times[0] / min(times) - 1),
            "median candidate %": 100 * (median(times) / min(times) - 1),
        }
        for plan, times in zip(plans, measured, strict=True)
    )
    show(rows)
    for who, column in (("chosen", "over the best %"), ("median", "median candidate %")):
        print(f"Within 10% of the best, {who}: {(rows[column] <= 10).sum()} of {len(rows)}")


def show(rows: pd.DataFrame) -> None:
    print(rows.to_string(float_format="{:.2f}".format))


def main() -> None:
    parts = {part.__name__: part for part in (ddp, collectives, table, sharding)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", choices=parts)
    parser.add_argument("--models", nargs="+", default=["resnet50", "bert", "dlrm"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--sets", type=int, default=20)
    parser.add_argument("--seconds", type=float, default=20, help="for timing collectives")
    options = parser.parse_args()
    parts[options.part](options)


if __name__ == "__main__":
    main()
