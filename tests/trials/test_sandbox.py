"""Steps that write, run as copies. The user's folder must be the same afterwards, bit for bit."""

import bz2
import glob
import io
import os
import shutil
import socket
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing, suppress
from ctypes import CDLL
from multiprocessing import resource_tracker
from multiprocessing.shared_memory import SharedMemory
from os import remove
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
import torch

from dlprof_jupyter.base.errors import TrialError
from dlprof_jupyter.distributed.job import run_on_ranks
from dlprof_jupyter.trials import worker as worker_module
from dlprof_jupyter.trials.copying import snapshot_of
from dlprof_jupyter.trials.sandbox import linux
from dlprof_jupyter.trials.worker import Worker

needs_landlock = pytest.mark.skipif(not linux.landlock_version(), reason="no Landlock here")
WITHOUT_KERNEL = (
    "from dlprof_jupyter.trials.sandbox import linux; linux.landlock_version = lambda: 0; "
    "linux.make_shared_memory_private = lambda: False; linux.restrict_network = lambda: None; "
)
FIRST_LANDLOCK = (
    "from dlprof_jupyter.trials.sandbox import linux; linux.landlock_version = lambda: 1; "
)
RUN = "[step() for step in snapshot.restore()[:1] for _ in range(times)][-1]"


def started(preamble=""):
    with pytest.MonkeyPatch.context() as patch:
        start = worker_module._START.replace("from dlprof", f"{preamble}from dlprof")
        patch.setattr(worker_module, "_START", start)
        return Worker()


@pytest.fixture(scope="module")
def enforced():
    with started() as worker:
        yield worker


@pytest.fixture(scope="module")
def unenforced():
    with started(WITHOUT_KERNEL) as worker:
        yield worker


@pytest.fixture(params=["enforced", "unenforced"])
def worker(request):
    return request.getfixturevalue(request.param)


def run(worker, step, times=1):
    with snapshot_of(step) as snapshot:
        return worker.call(eval, RUN, {"snapshot": snapshot, "times": times})


def state_of(folder):
    return {
        path: (path.is_file() and path.read_bytes(), path.lstat().st_mode, path.lstat().st_mtime_ns)
        for path in [folder, *folder.rglob("*")]
    }


def filled(folder):
    (folder / "old").mkdir(parents=True)
    (folder / "old" / "a.txt").write_text("a")
    (folder / "log.txt").write_text("real\n")
    (folder / "latest").symlink_to("log.txt")
    torch.save(torch.zeros(2), folder / "best.pt")
    np.save(folder / "array.npy", np.zeros(2))
    with closing(sqlite3.connect(folder / "runs.db")) as database, database:
        database.execute("CREATE TABLE runs AS SELECT 1 AS loss")
    return folder


@pytest.fixture
def folder(tmp_path):
    before = state_of(filled(tmp_path))
    yield tmp_path
    assert state_of(tmp_path) == before


def appends(folder):
    for name in ("log.txt", "latest"):
        with open(folder / name, "a") as file:
            file.write("copy\n")
    return (folder / "log.txt").read_text(), os.path.basename(file.name)


def compresses(folder):
    with bz2.open(folder / "best.pt", "wb") as file:
        file.write(b"copy")
    return bz2.decompress((folder / "best.pt").read_bytes())


def saves_with_torch(folder):
    torch.save(torch.ones(2), folder / "best.pt")
    torch.save(obj=torch.ones(3), f=str(folder / "new.pt"))
    return [torch.load(folder / name, mmap=True).tolist() for name in ("best.pt", "new.pt")]


def saves_torchscript(folder):
    layer = torch.nn.ReLU()
    torch.jit.save(torch.jit.trace(layer, torch.ones(1)), folder / "best.pt")
    torch.jit.script(layer).save(folder / "new.pt")
    return [torch.jit.load(folder / name)(-torch.ones(1)).item() for name in ("best.pt", "new.pt")]


def saves_safetensors(folder):
    from safetensors import safe_open
    from safetensors.torch import load_file, save_file

    save_file({"w": torch.ones(2)}, folder / "best.pt")
    with safe_open(folder / "best.pt", "pt") as file:
        assert isinstance(file, safe_open | None)
    return load_file(folder / "best.pt")["w"].tolist()


def saves_with_numpy(folder):
    mapped = np.load(folder / "array.npy", mmap_mode="r+")
    mapped[0] = 5
    mapped.flush()
    np.savez(folder / "new", np.ones(2))
    np.ones(2).tofile(folder / "log.txt")
    np.savetxt(folder / "new.txt", np.ones(2))
    arrays = np.load(folder / "array.npy"), np.fromfile(folder / "log.txt")
    return [array.tolist() for array in (*arrays, np.loadtxt(folder / "new.txt"))]


def inserts(folder):
    with closing(sqlite3.connect(folder / "runs.db")) as database, database:
        database.execute("INSERT INTO runs VALUES (2)")
    with closing(sqlite3.connect(f"file:{folder}/runs.db?mode=ro", uri=True)) as database:
        return database.execute("SELECT * FROM runs").fetchall()


def writes_then_renames(folder):
    with tempfile.NamedTemporaryFile("w", dir=folder, delete=False) as file:
        file.write("new")
    os.replace(file.name, folder / "log.txt")
    with tempfile.NamedTemporaryFile("w", delete=False) as file:
        file.write("newer")
    shutil.move(file.name, folder / "best.pt")
    (folder / "old").rename(folder / "older")
    texts = [(folder / name).read_text() for name in ("log.txt", "best.pt", "older/a.txt")]
    return texts, sorted(os.listdir(folder))


def rotates_folders(folder):
    os.makedirs(folder / "runs" / "1", exist_ok=True)
    shutil.copytree(folder / "old", folder / "runs" / "2")
    shutil.rmtree(folder / "old")
    (folder / "old").mkdir()
    remove(folder / "latest")
    os.symlink("runs/2/a.txt", folder / "latest")
    os.chmod(folder / "best.pt", 0o600)
    (folder / "array.npy").touch()
    os.truncate(folder / "log.txt", 2)
    found = sorted(glob.glob("**", root_dir=folder, recursive=True))
    return found, (folder / "latest").read_text(), (folder / "log.txt").read_text()


def makes_mistakes(folder):
    errors = []
    for mistake in (
        lambda: open(folder / "nowhere" / "log.txt", "w"),  # noqa: SIM115
        lambda: open(folder / "log.txt", "x"),  # noqa: SIM115
        lambda: os.rmdir(folder / "old"),
        lambda: os.mkdir(folder / "old"),
        lambda: [os.remove(folder / "best.pt") for _ in range(2)],
        lambda: torch.load(folder / "best.pt"),
    ):
        with pytest.raises(OSError) as raised:
            mistake()
        errors.append(raised.type)
    return errors


@pytest.mark.parametrize(
    "writer",
    [
        appends,
        compresses,
        saves_with_torch,
        saves_torchscript,
        saves_safetensors,
        saves_with_numpy,
        inserts,
        writes_then_renames,
        rotates_folders,
        makes_mistakes,
    ],
)
@pytest.mark.slow
def test_a_step_that_writes_sees_what_it_would_have_seen(worker, folder, writer, tmp_path_factory):
    expected = writer(filled(tmp_path_factory.mktemp("twin")))
    assert run(worker, lambda: writer(folder)) == expected


@pytest.mark.skipif(not os.path.isdir("/dev/shm"), reason="no /dev/shm")
@pytest.mark.slow
def test_files_in_shared_memory_are_the_users_too():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as name:
        before = state_of(folder := filled(Path(name)))
        with started() as worker:
            assert run(worker, lambda: saves_with_torch(folder))[0] == [1, 1]
            if not worker.call(os.access, folder, os.W_OK):
                with pytest.raises(TrialError, match=r"log\.txt"):
                    run(worker, lambda: os.system(f"echo 1 >> {folder}/log.txt"))
        assert state_of(folder) == before


@needs_landlock
@pytest.mark.parametrize("command", ["echo 1 >> log.txt", "rm log.txt", "mv log.txt other.txt"])
def test_a_program_is_refused_even_if_its_failure_is_ignored(enforced, folder, command):
    with pytest.raises(TrialError, match=r"tried to write .*log\.txt"):
        run(enforced, lambda: os.system(command.replace("log.txt", str(folder / "log.txt"))))


@needs_landlock
def test_a_program_changes_no_mode_and_no_time(enforced, folder):
    run(enforced, lambda: subprocess.run(["chmod", "600", folder / "log.txt"], check=True))
    run(enforced, lambda: CDLL(None).utime(bytes(folder / "log.txt"), None))


@needs_landlock
def test_a_bare_permission_denied_is_given_its_file(enforced, folder):
    def save(path):
        if CDLL(None).open(path.encode(), os.O_WRONLY) < 0:
            raise RuntimeError("I/O error: Permission denied (os error 13)")

    with pytest.raises(TrialError, match=r"tried to write .*best\.pt"):
        run(enforced, lambda: save(f"{folder}/best.pt"))


def test_a_writer_that_is_not_redirected_is_named(worker, folder):
    with pytest.raises(TrialError, match=r"tried to .*log\.txt"):
        run(worker, lambda: io.FileIO(folder / "log.txt", "w"))


def test_without_the_kernel_a_program_is_not_started(unenforced, folder):
    def step():
        with suppress(Exception):
            subprocess.run(["rm", folder / "log.txt"], check=False)

    with pytest.raises(TrialError, match=r"run `rm .*log\.txt`"):
        run(unenforced, step)


def test_without_the_kernel_a_native_write_is_not_repeated(unenforced, tmp_path):
    (log := tmp_path / "native.log").touch()

    def step():
        CDLL(None).write(CDLL(None).open(bytes(log), os.O_WRONLY | os.O_APPEND), b"x", 1)

    with pytest.raises(TrialError, match=r"native\.log changed"):
        run(unenforced, step, times=5)
    assert log.read_text() == "x"


@pytest.mark.slow
def test_a_module_that_opens_its_log_when_imported_is_confined(tmp_path, monkeypatch):
    log = tmp_path / "train.log"
    source = f"log = open({str(log)!r}, 'w')\nclass Model: pass\n"
    (tmp_path / "opens_a_log.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    module = __import__("opens_a_log")
    with module.log:
        module.log.write("real")
    model = module.Model()
    with started() as worker:
        assert run(worker, lambda: type(model).__name__) == "Model"
    assert log.read_text() == "real"


@pytest.fixture(params=["tcp", "udp", "unix"])
def server(request):
    kind = socket.SOCK_DGRAM if request.param == "udp" else socket.SOCK_STREAM
    family = socket.AF_UNIX if request.param == "unix" else socket.AF_INET
    with tempfile.TemporaryDirectory() as folder, socket.socket(family, kind) as server:
        server.bind(f"{folder}/tracker" if request.param == "unix" else ("127.0.0.1", 0))
        server.setblocking(False)
        if kind == socket.SOCK_STREAM:
            server.listen()
        yield family, kind, server.getsockname()
        with pytest.raises(BlockingIOError):
            server.accept() if kind == socket.SOCK_STREAM else server.recv(1)


def reports_to(family, kind, address, client=socket.socket):
    with suppress(Exception), closing(client(family, kind)) as connection:
        connection.connect(address)
        connection.send(b"loss")


def test_a_connection_is_named_even_if_its_failure_is_swallowed(worker, server):
    if server[1] == socket.SOCK_DGRAM and linux.landlock_version() < 10:
        pytest.skip("the socket cannot even be made")
    with pytest.raises(TrialError, match=r"connect to (127\.0\.0\.1:\d+|/.*tracker)"):
        run(worker, lambda: reports_to(*server))


@pytest.mark.parametrize("server", ["tcp"], indirect=True)
@pytest.mark.slow
def test_a_client_that_tries_for_ever_is_stopped(server):
    def step():
        while True:
            reports_to(*server)
            time.sleep(0.1)

    with started() as worker, pytest.raises(TrialError, match=r"connect to 127\.0\.0\.1"):
        run(worker, step)


@needs_landlock
def test_native_code_cannot_connect(enforced, server):
    if server[0] == socket.AF_UNIX and linux.landlock_version() < 9:
        pytest.skip("this Landlock does not cover named sockets")
    run(enforced, lambda: reports_to(*server, socket.SocketType))


@needs_landlock
@pytest.mark.parametrize("server", ["tcp", "udp"], indirect=True)
@pytest.mark.slow
def test_the_first_landlock_is_enough(server, folder):
    def step():
        reports_to(*server, socket.SocketType)
        return CDLL(None).truncate(bytes(folder / "best.pt"), 0), appends(folder)[0]

    with started(FIRST_LANDLOCK) as worker:
        assert run(worker, step) == (-1, "real\ncopy\ncopy\n")


@pytest.mark.parametrize("server", ["tcp"], indirect=True)
@pytest.mark.slow
def test_ranks_reach_each_other_and_nothing_else(server, folder):
    def on_rank():
        reports_to(*server, socket.SocketType)
        torch.distributed.all_reduce(total := torch.ones(1))
        return total.item(), saves_with_torch(folder)[0]

    cpu = [min(os.sched_getaffinity(0))] if sys.platform == "linux" else [0]
    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    try:
        assert run_on_ranks(on_rank, (), [cpu, cpu], 120) == [(2, [1, 1])] * 2
    finally:
        cloudpickle.unregister_pickle_by_value(sys.modules[__name__])


def test_loader_workers_share_their_batches(worker):
    loader = torch.utils.data.DataLoader(torch.arange(8), batch_size=2, num_workers=1)
    assert run(worker, lambda: sum(batch.sum().item() for batch in loader)) == 28


def test_the_users_temporary_files_can_be_read(worker):
    with tempfile.NamedTemporaryFile("w") as file:
        print("data", file=file, flush=True)
        name = os.path.basename(file.name)
        assert run(worker, lambda: Path(tempfile.gettempdir(), name).read_text()) == "data\n"


def test_shared_and_mapped_memory_is_copied(worker, folder):
    shared, block = torch.zeros(2).share_memory_(), SharedMemory(create=True, size=2)
    mapped = np.load(folder / "array.npy", mmap_mode="r+")
    from_file = torch.from_file(str(folder / "log.txt"), shared=True, size=2, dtype=torch.uint8)

    def step():
        shared[0] = mapped[0] = from_file[0] = block.buf[0] = 1

    try:
        run(worker, step)
        assert (shared[0], mapped[0], from_file[0], block.buf[0]) == (0, 0, ord("r"), 0)
    finally:
        block.close()
        block.unlink()
        resource_tracker._resource_tracker._stop()


@pytest.mark.slow
def test_scratch_space_is_bounded_and_removed(folder):
    def step():
        for number in range(30):
            (folder / f"{number}.bin").write_bytes(bytes(1000))
        time.sleep(2)
        (folder / "0.bin").unlink()
        return Path(os.environ["TMPDIR"]).parent

    limit = "from dlprof_jupyter.trials.sandbox import overlay; overlay._MOST_BYTES = 10_000; "
    with started(limit) as worker:
        scratch = run(worker, step)
        assert sum(path.stat().st_size for path in scratch.rglob("*.bin")) == 10_000
    assert not scratch.exists()
