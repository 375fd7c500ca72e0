"""Runs everything with the working folder, TMPDIR and the cache on a disk that is full.

python -m benchmarks.stress.full_disk [NAME...]

The disk is a small tmpfs in a mount namespace of its own, so this needs Linux and `unshare`.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from pathlib import Path

from benchmarks.stress.kernel import IN_WORKERS, Kernel, finish

_WRITERS = {
    "save": "profile.save('kept.dlprof')",
    "html": "profile.export('kept.html')",
    "chrome": "profile.export('kept.json')",
    "csv": "profile.export('kept.csv')",
    "benchdnn": "profile.export('kept', 'benchdnn')",
    "--save": "%dlprof --save kept.dlprof for _ in range(100): profiled()",
}
_CAPTURE = "%dlprof --full --memory -o made for _ in range(100): profiled()"
_CASES = {"capture": f"{_CAPTURE}\nassert len(made.steps) == 100", **_WRITERS, **IN_WORKERS}
# Free bytes and free inodes. With a little room, an operation gets further before it fails.
_ROOMS = {"no bytes": (0, 50), "no inodes": (0, 0), "24 kB": (24 << 10, 50)}
_CAUSES = ["No space left on device"]
_INSIDE = "DLPROF_STRESS_NAMESPACE"


@contextmanager
def filled(disk: Path, free_bytes: int, free_inodes: int) -> Iterator[None]:
    with tempfile.TemporaryDirectory(dir=disk) as folder:
        room = os.statvfs(disk)
        # A running worker may have taken some of it meanwhile.
        with suppress(OSError):
            Path(folder, "bytes").write_bytes(bytes(room.f_bavail * room.f_frsize - free_bytes))
        for number in range(os.statvfs(disk).f_favail - free_inodes):
            Path(folder, str(number)).touch()
        yield


def contents(folder: Path) -> dict[Path, bytes]:
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def outcome_of(kernel: Kernel, disk: Path, code: str, room: tuple[int, int]) -> str:
    kernel.forget_measurements()
    before = contents(kernel.home)
    with filled(disk, *room):
        outcome = kernel.checked(code, _CAUSES)
    if outcome != "ok" and contents(kernel.home) != before:
        return "OLD FILES CHANGED"
    return outcome


def outcome_midway(kernel: Kernel, disk: Path, name: str) -> str:
    """The disk fills once the workers, or the launcher and both ranks, have started."""
    kernel.forget_measurements()
    with ThreadPoolExecutor() as pool:
        running = pool.submit(kernel.checked, IN_WORKERS[name], _CAUSES)
        while not running.done() and len(kernel.helpers()) < (3 if name == "scale" else 1):
            wait([running], 0.1)
        with filled(disk, *_ROOMS["no bytes"]):
            return running.result()


def main(disk: Path, names: list[str]) -> list[str]:
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m,nr_inodes=999", "-", disk], check=True)
    outcomes = []
    with Kernel(disk) as kernel:
        for code in _WRITERS.values():
            kernel.must_run(code)
        # What is written from now on differs from the old files.
        kernel.must_run(f"{_CAPTURE}\nprofile = made\nchanges()")
        for name in names:
            found = {key: outcome_of(kernel, disk, _CASES[name], r) for key, r in _ROOMS.items()}
            if name in IN_WORKERS:
                found["midway"] = outcome_midway(kernel, disk, name)
            print(f"{name}: {found}", flush=True)
            outcomes += found.values()
    subprocess.run(["umount", "--lazy", disk], check=True)
    return outcomes


if __name__ == "__main__":
    if _INSIDE not in os.environ:
        command = ["unshare", "--map-root-user", "--mount", sys.executable, *sys.orig_argv[1:]]
        os.execvpe(command[0], command, os.environ | {_INSIDE: "1"})
    with tempfile.TemporaryDirectory() as folder:
        finish(main(Path(folder), sys.argv[1:] or list(_CASES)))
