import pytest

from dlprof_jupyter.machine import caches
from dlprof_jupyter.projection.ceilings import largest_working_set

MB = 1 << 20


def span(cpu, width):
    first = cpu // width * width
    return f"{first}-{first + width - 1}" if width > 1 else str(cpu)


# For each CPU: the megabytes of its L2 and L3, and how many CPUs share each.
MACHINES = {
    "chiplets": [((1, 1), (32, 8))] * 96,
    "stacked": [((1, 1), (96, 8))] * 192,
    "sockets": [((2, 1), (105, 56))] * 112,
    "hybrid": [((2, 1), (36, 24))] * 8 + [((4, 4), (36, 24))] * 16,
    "unequal": [((1, 1), (32, 8))] * 8 + [((1, 1), (96, 8))] * 8,
}


@pytest.fixture
def read(tmp_path, monkeypatch):
    def build(name, mask=None):
        for cpu, levels in enumerate(MACHINES[name]):
            files = {"topology/thread_siblings_list": cpu}
            for level, (size, width) in enumerate(levels, 2):
                facts = {"level": level, "size": f"{size << 10}K", "type": "Unified"}
                facts["shared_cpu_list"] = span(cpu, width)
                files |= {f"cache/index{level}/{key}": text for key, text in facts.items()}
            for file, text in files.items():
                path = tmp_path / f"sys/devices/system/cpu/cpu{cpu}" / file
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(f"{text}\n")
        monkeypatch.setattr(caches, "allowed_cpus", lambda: set(mask or range(len(MACHINES[name]))))
        return caches.read_caches(tmp_path)

    return build


@pytest.mark.parametrize(
    ("machine", "mask", "threads", "megabytes"),
    [
        ("chiplets", None, 96, [96, 384]),
        ("chiplets", None, 4, [4, 128]),
        ("chiplets", None, 1, [1, 32]),
        ("chiplets", range(12, 20), 64, [8, 64]),
        ("stacked", None, 192, [192, 2304]),
        ("sockets", None, 112, [224, 210]),
        ("sockets", range(56, 112), 56, [112, 105]),
        ("hybrid", None, 24, [32, 36]),
        ("unequal", None, 1, [1, 96]),
    ],
)
def test_memory_is_measured_beyond_every_cache_in_reach(read, machine, mask, threads, megabytes):
    found = read(machine, mask)
    assert [cache.capacity(threads) / MB for cache in found] == megabytes
    size, is_beyond = largest_working_set(found, threads, free=1 << 40)
    assert is_beyond
    assert size >= 4 * sum(megabytes) * MB


def test_with_little_free_memory_its_bandwidth_is_not_claimed(read):
    assert largest_working_set(read("chiplets"), 96, free=2000 * MB) == (500 * MB, False)
