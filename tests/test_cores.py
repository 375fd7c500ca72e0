import os

import psutil
import pytest

from dlprof_jupyter.machine.cores import count_cores
from dlprof_jupyter.machine.memory import free_bytes

V1 = "sys/fs/cgroup/cpu,cpuacct/job/cpu.cfs"


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(str(text))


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
        write(tmp_path, siblings | files)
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


def test_a_quota_is_found_below_a_containers_own_mount(machine):
    cores = machine(
        {
            "proc/self/cgroup": "3:cpu,cpuacct:/docker/abc/job",
            "proc/self/mountinfo": "1 0 0:1 /docker/abc /cg/cpu rw - cgroup none rw,cpu,cpuacct",
            "cg/cpu/job/cpu.cfs_quota_us": 300000,
            "cg/cpu/job/cpu.cfs_period_us": 100000,
        }
    )
    assert cores.usable == 3


def v2(group, stat="", **files):
    named = {**files, "stat": stat}
    return {f"sys/fs/cgroup/{group}/memory.{name}": text for name, text in named.items()}


def v1(group, limit, usage, stat=""):
    return v2(f"memory/{group}", stat, limit_in_bytes=limit, usage_in_bytes=usage)


@pytest.mark.parametrize(
    ("membership", "files", "free"),
    [
        ("0::/a/b", v2("a/b", max=900, current=200), 700),
        ("0::/a/b", v2("a/b", max="max", current=200) | v2("a", max=1000, current=700), 300),
        ("0::/a/b", v2("a/b", max=500, current=200) | v2("a", max=1000, current=900), 100),
        ("0::/a", v2("a", max=1000, high=600, current=200), 400),
        ("0::/a", v2("a", max=1000, high=600, current=700), 0),
        ("0::/a", v2("a", "anon 100\ninactive_file 800", max=1000, current=950), 850),
        ("0::/a", v2("a", max=1000, current=0) | v2("other", max=10, current=0), 1000),
        ("4:memory:/a/b\n0::/", v1("a/b", 2**63 - 4096, 100) | v1("a", 1000, 600), 400),
        ("4:memory:/a", v1("a", 1000, 900, "inactive_file 1\ntotal_inactive_file 500"), 600),
        ("4:memory:/docker/abc", v1("", 2**63, 100, "hierarchical_memory_limit 800"), 700),
        (
            "0::/pod/x\\x2dy/job",
            v2("in/job", max=500, current=100)
            | {"proc/self/mountinfo": r"1 0 0:1 /pod/x\134x2dy /sys/fs/cgroup/in rw - cgroup2 a b"},
            400,
        ),
    ],
)
def test_free_memory_is_the_least_that_any_cgroup_leaves(tmp_path, membership, files, free):
    write(tmp_path, {"proc/self/cgroup": membership, **files})
    assert free_bytes(tmp_path) == free
