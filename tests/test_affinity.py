"""Real processes, because OpenMP binds threads as it loads."""

import json
import os
import subprocess
import sys

import pytest

from dlprof_jupyter.machine import affinity

CPUS = sorted(os.sched_getaffinity(0))[:2] if sys.platform == "linux" else []
pytestmark = pytest.mark.skipif(len(CPUS) < 2, reason="needs Linux and two CPUs")

SCRIPT = """
import json, os, sys
os.sched_setaffinity(0, json.loads(sys.argv[1]))
import torch
from dlprof_jupyter.machine.topology import read_topology
from dlprof_jupyter.projection.replay.replayer import cpus_in_use
from dlprof_jupyter.trials.worker import Worker

own, seen = os.sched_getaffinity(0), [cpus_in_use(2)]
seen.append([cpu for core in read_topology().cores for cpu in core.cpus])
with Worker(confined=False) as worker:
    seen.append(worker.call(os.sched_getaffinity, 0))
assert os.sched_getaffinity(0) == own
torch.ones(1 << 20).exp()
seen.append(cpus_in_use(2))
print(json.dumps([sorted(cpus) for cpus in seen]))
"""


@pytest.mark.parametrize(
    ("variables", "mask"),
    [
        ({"OMP_PROC_BIND": "close", "OMP_PLACES": "cores"}, CPUS),
        ({"GOMP_CPU_AFFINITY": " ".join(map(str, CPUS[::-1]))}, CPUS),
        ({"OMP_PROC_BIND": "true"}, CPUS[1:]),
        ({"GOMP_CPU_AFFINITY": " ".join(map(str, CPUS))}, CPUS[:1]),
    ],
)
@pytest.mark.slow
def test_binding_hides_no_cpu_and_adds_none(variables, mask):
    command = [sys.executable, "-c", SCRIPT, json.dumps(mask)]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == [mask] * 4


def test_a_mask_that_the_user_narrows_later_is_respected(monkeypatch):
    for name in affinity.BINDING_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    with affinity.running_on(CPUS[1:]):
        assert affinity.allowed_cpus() == set(CPUS[1:])
