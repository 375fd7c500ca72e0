"""`python -m dlprof_jupyter run` on the ranks of a user's own job."""

import os
import shutil
import subprocess
import sys
from contextlib import ExitStack

import pytest
from pytest import approx

import dlprof_jupyter as dl
from dlprof_jupyter.cli import main
from dlprof_jupyter.distributed.layouts import torchrun_line
from dlprof_jupyter.simulation.balance import balance_of, straggler_of

from support.lab import kernel_environment

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="it uses Linux's own commands"),
]

SCRIPT = """import os, sys, time, torch
from torch import distributed, nn
distributed.init_process_group("gloo")
rank = distributed.get_rank()
print(f"{rank} on {sorted(os.sched_getaffinity(0))} with {sys.argv[1:]}", flush=True)
model = nn.parallel.DistributedDataParallel(nn.Linear(64, 64))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(4):
    time.sleep(0.4 * rank)
    optimizer.zero_grad()
    model(torch.ones(8, 64)).sum().backward()
    optimizer.step()
distributed.barrier()
if rank and "fail" in sys.argv:
    raise ValueError("bad batch")
time.sleep(600 * ("fail" in sys.argv))
distributed.destroy_process_group()
"""
PROFILED = ["-m", "dlprof_jupyter", "run", "--full", "train.py"]


def start(command, folder, interface="lo", **options):
    folder.mkdir(exist_ok=True)
    (folder / "train.py").write_text(SCRIPT)
    variables = {"GLOO_SOCKET_IFNAME": interface, "PET_LOCAL_ADDR": "127.0.0.1"}
    return subprocess.Popen(
        command,
        cwd=folder,
        env=kernel_environment() | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        **options,
    )


def output_of(job):
    try:
        return job.communicate(timeout=200)[0]
    finally:
        job.terminate()


def assert_rank_1_is_late(paths):
    balance = balance_of(dl.load(paths))
    assert list(balance["rank"]) == [0, 1] and straggler_of(balance)[0] == 1
    parts = balance[["compute_ms", "exposed_ms", "other_ms"]].sum(axis=1)
    assert list(parts) == approx(list(balance["step_ms"]))


def test_the_printed_line_pins_and_a_failure_keeps_every_profile(tmp_path, capsys, two_cores):
    first, second = sorted(os.sched_getaffinity(0))[:2]
    words = ["fail", "a b; $HOME"]
    line = torchrun_line([[second], [first]], [*PROFILED, *words], pinned=True)
    job = start(f"exec env {line}", tmp_path, shell=True)
    printed = output_of(job)
    assert job.returncode == 1 and "ValueError: bad batch" in printed
    assert f"0 on [{second}] with {words}" in printed and f"1 on [{first}]" in printed
    paths = [str(tmp_path / f"train.rank{rank}.dlprof") for rank in (0, 1)]
    assert_rank_1_is_late(paths)
    assert main(["report", *paths]) == 0
    assert "Rank 1 is the straggler" in capsys.readouterr().out


@pytest.fixture
def hosts():
    """The commands that enter two new network namespaces, joined only to each other."""
    if not all(map(shutil.which, ("unshare", "nsenter", "ip"))):
        pytest.skip("unshare, nsenter and ip are needed")
    with ExitStack() as stack:

        def host(*command):
            # The namespace lasts until `cat` loses its input.
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            holder = subprocess.Popen([*command, "sh", "-c", "echo; exec cat"], **pipes)
            if not stack.enter_context(holder).stdout.readline():
                pytest.skip("network namespaces are not permitted")
            return holder.pid, ["nsenter", f"-t{holder.pid}", "-U", "-n", "--preserve-credentials"]

        _, first = host("unshare", "--map-root-user", "--net")
        pid, second = host(*first, "unshare", "--net")
        cable = f"ip link add cable type veth peer name cable netns {pid}"
        if subprocess.call([*first, *cable.split()]):
            pytest.skip("virtual Ethernet devices are not permitted")
        for number, enter in enumerate((first, second), 1):
            setup = f"ip address add 192.0.2.{number}/24 dev cable && ip link set cable up"
            subprocess.check_call([*enter, "sh", "-c", f"{setup} && ip link set lo up"])
        yield first, second


def test_two_hosts_each_save_their_rank(tmp_path, hosts):
    launch = ["torchrun", "--nnodes=2", "--master-addr=192.0.2.1"]
    jobs = [
        start([*enter, *launch, f"--node-rank={n}", *PROFILED], tmp_path / str(n), "cable")
        for n, enter in enumerate(hosts)
    ]
    try:
        printed = [output_of(job) for job in jobs]
    finally:
        jobs[1].terminate()
    assert [job.returncode for job in jobs] == [0, 0], printed
    assert_rank_1_is_late([tmp_path / f"{n}/train.rank{n}.dlprof" for n in (0, 1)])
