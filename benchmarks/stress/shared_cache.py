"""Two kernels on one new cache: both project at once, then both write as fast as they can.

python -m benchmarks.stress.shared_cache
"""

import sqlite3
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

from benchmarks.stress.kernel import Kernel, finish

_WRITES, _ROUNDS = 100, 10
_WRITE = f"""
from dlprof_jupyter.machine import store
for number in range({_WRITES}):
    key = b"%d %d" % (os.getpid(), number)
    store.remember("stress", {{key: key * 50}}, 600)
    assert store.recall("stress")[key] == key * 50
"""
_PROJECT_FROM_THE_CACHE = """
from unittest import mock
with mock.patch("dlprof_jupyter.trials.pool.Worker", side_effect=AssertionError):
    assert profile.project().coverage == first.coverage > 0.5
"""


def at_once(kernels: Sequence[Kernel], code: str) -> list[str]:
    with ThreadPoolExecutor() as pool:
        outcomes = list(pool.map(lambda kernel: kernel.checked(code), kernels))
    (file,) = kernels[0].cache.iterdir()
    with closing(sqlite3.connect(file)) as database:
        (health,) = database.execute("PRAGMA integrity_check").fetchone()
    return outcomes if health == "ok" else [f"DAMAGED {health}"]


def main() -> None:
    with (
        tempfile.TemporaryDirectory() as folder,
        Kernel(Path(folder, "first")) as first,
        Kernel(Path(folder, "second"), cache=first.cache) as second,
    ):
        kernels = [first, second]
        outcomes = at_once(kernels, "first = profile.project()")
        outcomes += at_once(kernels, _PROJECT_FROM_THE_CACHE)
        print(f"Projecting, and again from the cache alone: {outcomes}", flush=True)
        found = 0
        for _ in range(_ROUNDS):
            first.forget_measurements()
            outcomes += at_once(kernels, _WRITE)
            found += first.value("len(store.recall('stress'))")
        written = len(kernels) * _WRITES * _ROUNDS
        print(f"{found:,} of {written:,} entries were kept: {set(outcomes)}")
    finish([*outcomes, "ok" if found == written else "LOST"])


if __name__ == "__main__":
    main()
