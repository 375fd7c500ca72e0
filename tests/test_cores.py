import os

import psutil
import pytest

from dlprof_jupyter.machine.cores import count_cores

V1 = "sys/fs/cgroup/cpu,cpuacct/job/cpu.cfs"


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Eight cores with two hardware threads each."""

    def build(files, cpus=range(16)):
        monkeypatch.setattr(os, "cpu_count", lambda: 16)
        monkeypatch.setattr(psutil, "cpu_count", lambda logical: 8)
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(cpus), raising=False)
        siblings = {
            f"sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list": f"{n % 8},{n % 8 + 8}"
            for n in range(16)
        }
        for name, text in (siblings | files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return count_cores(tmp_path)

    return build


@pytest.mark.parametrize(
    ("files", "usable", "limit"),
    [
        ({}, 8, "8 physical cores"),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "max 100000"}, 8, "physical"),
        ({"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/cpu.max": "250000 100000"}, 2, "2.5"),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "50000 100000"}, 1, "cgroup"),
        (
            {
                "proc/self/cgroup": "5:memory:/x\n3:cpu,cpuacct:/job",
                f"{V1}_quota_us": "400000",
                f"{V1}_period_us": "100000",
            },
            4,
            "cgroup CPU quota of 4 cores",
        ),
        (
            {
                "proc/self/cgroup": "3:cpu,cpuacct:/job",
                f"{V1}_quota_us": "-1",
                f"{V1}_period_us": "1",
            },
            8,
            "physical",
        ),
    ],
)
def test_the_tightest_limit_is_named(machine, files, usable, limit):
    cores = machine(files)
    assert cores.usable == usable
    assert limit in cores.limit


def test_sibling_threads_in_the_affinity_mask_are_one_core(machine):
    cores = machine({}, cpus=[0, 1, 2, 8, 9])
    assert (cores.usable, cores.limit) == (3, "the CPU affinity mask of 3 physical cores")
