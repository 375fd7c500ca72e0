"""As in a notebook, the output goes to pipes that only Python threads empty."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses glibc's names")

SCRIPT = """
import ctypes, faulthandler, os, threading, time, torch, dlprof_jupyter as dl
libc, report = ctypes.CDLL(None), open(os.dup(1), "w")
faulthandler.dump_traceback_later(100, exit=True, file=report)
arrived = {1: [], 2: []}

def empty(pipe, into):
    while block := os.read(pipe, 4096):
        into.append(block)

def stream(name):
    return ctypes.c_void_p(ctypes.c_void_p.in_dll(libc, name).value)

def chatter(letter, find_stream):
    for _ in range(20):
        libc.fputs(letter * 1_000_000, find_stream())
        time.sleep(0.005)

readers = []
for descriptor, into in arrived.items():
    pipe, end = os.pipe()
    os.dup2(end, descriptor)
    os.close(end)
    readers.append(threading.Thread(target=empty, args=(pipe, into)))
    readers[-1].start()

as_in_cpp = stream("stdout")
talks = [(b"@", lambda: stream("stdout")), (b"%", lambda: as_in_cpp)]
talks.append((b"&", lambda: stream("stderr")))
talkers = [threading.Thread(target=chatter, args=talk) for talk in talks]
with dl.record() as r:
    kept = stream("stdout")
    libc.puts(b"!" * 3_000_000)
    for talker in talkers:
        talker.start()
    torch.ones(8, 8) @ torch.ones(8, 8)
    time.sleep(0.2)
while any(talker.is_alive() for talker in talkers):
    with dl.record():
        pass
libc.fputs(b"$", kept)
libc.fflush(None)
for descriptor, reader in zip(arrived, readers):
    os.close(descriptor)
    reader.join()
out, error = (b"".join(blocks) for blocks in arrived.values())
print(*map(out.count, b"!@%$"), len(out), error.count(b"&"), file=report, flush=True)
os._exit(0)
"""


@pytest.mark.slow
def test_any_amount_arrives_from_any_thread():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert done.stdout == "3000000 20000000 20000000 1 43000002 20000000\n"
