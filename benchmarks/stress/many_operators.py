"""Profiles ten million operators in a kernel, sampled and in full, and saves and loads the result.

python -m benchmarks.stress.many_operators [--operators N] [sampled] [full]
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks.stress.kernel import Kernel, finish

_PER_STEP = 1000
# Neither operator calls another, so each call is one row's count.
_SETUP = f"""
import resource
from dlprof_jupyter.profiles.profile import tables_of

class Chain(torch.nn.Module):
    def forward(self, values):
        for _ in range({_PER_STEP // 2}):
            values = values.neg().sin()
        return values

chain, values = Chain(), torch.ones(4)
def peak_mb():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
"""
_ROUND_TRIP = """
made.save("made.dlprof")
loaded, size = dl.load("made.dlprof"), os.path.getsize("made.dlprof")
os.remove("made.dlprof")
assert loaded.stats == made.stats
for name, table in tables_of(made).items():
    assert table.equals(tables_of(loaded)[name]), name
"""


def run(kernel: Kernel, mode: str, steps: int) -> list[str]:
    kernel.must_run(_SETUP)
    peak_before = kernel.value("peak_mb()")
    cell = f"%%dlprof -o made {'--full' if mode == 'full' else ''}\n"
    seconds = kernel.must_run(f"{cell}for _ in range({steps}):\n    chain(values)")
    grown = kernel.value("peak_mb()") - peak_before
    counts = kernel.value("made.ops.groupby('name').calls.sum().to_dict()")
    found_steps, wall_ms = kernel.value("(len(made.steps), float(made.wall_ms))")
    round_trip = kernel.checked(_ROUND_TRIP)
    print(
        f"{mode}: {counts} in {found_steps:,} steps; the cell took {seconds:.0f} s, of which "
        f"{wall_ms / 1e3:.0f} s is wall_ms; the peak grew by {grown:.0f} MB; "
        f"{kernel.value('size') / 1e6:.1f} MB saved and loaded: {round_trip}",
        flush=True,
    )
    true = dict.fromkeys(("aten::neg", "aten::sin"), steps * _PER_STEP // 2)
    return [round_trip, "ok" if (counts, found_steps) == (true, steps) else "MISCOUNTED"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--operators", type=int, default=10_000_000)
    parser.add_argument("modes", nargs="*", default=["sampled", "full"])
    options, outcomes = parser.parse_args(), []
    for mode in options.modes:
        with tempfile.TemporaryDirectory() as folder, Kernel(Path(folder)) as kernel:
            outcomes += run(kernel, mode, options.operators // _PER_STEP)
    finish(outcomes)


if __name__ == "__main__":
    main()
