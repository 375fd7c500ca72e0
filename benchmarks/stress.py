"""Interrupts each long operation at random moments in a real kernel, and kills its workers.

python -m benchmarks.stress [--times N] [OPERATION...]
"""

import argparse
import math
import os
import random
import tempfile
import threading
import time
from collections import Counter
from contextlib import suppress

import psutil
from jupyter_client.manager import start_new_kernel

SETUP = """
%load_ext dlprof_jupyter
import glob, hashlib, os, signal, tempfile, threading, time, torch
import dlprof_jupyter as dl

def trainer():
    layers = (torch.nn.Conv2d(3, 8, 3), torch.nn.Flatten(), torch.nn.Linear(288, 4))
    model, images = torch.nn.Sequential(*layers), torch.randn(4, 3, 8, 8)
    optimizer = torch.optim.Adam(model.parameters())
    def step():
        optimizer.zero_grad()
        loss = model(images).square().mean()
        loss.backward()
        optimizer.step()
        return loss
    return step, model, optimizer

(step, model, optimizer), profiled = trainer(), trainer()[0]
step()
with dl.record(full=True) as recording:
    for _ in range(300):
        profiled()
profile = recording.profile
profile.save("kept.dlprof")

def state():
    moments = [value for one in optimizer.state.values() for value in one.values()]
    tensors = [*model.parameters(), *moments, torch.get_rng_state()]
    return (
        hashlib.sha1(b"".join(one.detach().numpy().tobytes() for one in tensors)).hexdigest(),
        torch.get_num_threads(), torch.is_grad_enabled(), torch.nn.Module.__call__,
        torch.autograd.profiler._is_profiler_enabled, signal.getsignal(signal.SIGURG),
        [one.name for one in threading.enumerate() if "dlprof" in one.name],
        sorted(glob.glob(os.path.join(tempfile.gettempdir(), "dlprof*")) + os.listdir()),
        len(dl.load("kept.dlprof").steps),
    )

def interrupted(code, after):
    # Sent from inside, so that it cannot land between two cells.
    timer = threading.Timer(after, os.kill, (os.getpid(), signal.SIGINT))
    try:
        timer.start()
        try:
            exec(get_ipython().transform_cell(code), globals())
        finally:
            timer.cancel()
            timer.join()
            time.sleep(0.02)
    except KeyboardInterrupt:
        timer.cancel()
        raise

before = state()
"""
FORGET = "os.environ['DLPROF_CACHE'] = tempfile.mkdtemp(prefix='cache')\n"
OPERATIONS = {
    "profile": "%%dlprof\nfor _ in range(300):\n    profiled()",
    "files": "profile.save('kept.dlprof'); dl.load('kept.dlprof')",
    "project": FORGET + "profile.project()",
    "predict": FORGET + "dl.predict(step)",
    "optimize": "dl.optimize(step, model, optimizer, budget=12)",
    "tune": "%%dltune --budget 6\nstep()",
    "graph_width": "dl.graph_width(step)",
    "scale": "dl.scale(step, model, layouts=[(2, 1)], budget=4)",
    "plan_sharding": "dl.plan_sharding([(1000, 8)] * 3, [torch.ones(64, 4).long()] * 3)",
}


class Kernel:
    def __init__(self, folder: str) -> None:
        environment = os.environ | {"TMPDIR": os.path.join(folder, "tmp"), "STRESS_MARK": folder}
        os.mkdir(environment["TMPDIR"])
        self.manager, self.client = start_new_kernel(env=environment, cwd=folder)
        self._folder = folder
        assert self.run(SETUP) == "ok"

    def run(self, code: str) -> str:
        reply = self.client.execute_interactive(code, output_hook=lambda _: None, timeout=300)
        self.last_reply = reply["content"]
        return str(reply["content"].get("ename", "ok"))

    def helpers(self) -> list[psutil.Process]:
        """By their environment, which also finds those whose parent has died."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                is_ours = process.environ().get("STRESS_MARK") == self._folder
                found += [process] * (is_ours and process.pid != self.manager.provisioner.pid)
        return found

    def kill_a_helper(self) -> None:
        with suppress(psutil.Error, IndexError):
            random.choice(self.helpers()).kill()

    def with_a_kill(self, code: str, after: float) -> str:
        timer = threading.Timer(after, self.kill_a_helper)
        timer.start()
        outcome = self.checked(code)
        timer.cancel()
        return outcome

    def checked(self, code: str) -> str:
        outcome, reply = self.run(code), self.last_reply
        if left := psutil.wait_procs(self.helpers(), timeout=2)[1]:
            return f"LEFT RUNNING {left[0].cmdline()}"
        if self.run("assert state() == before, (state(), before)") != "ok":
            self.run("changed = [(a, b) for a, b in zip(before, state()) if a != b]")
            self.run("before = state(); assert False, changed")
            return f"STATE CHANGED {self.last_reply.get('evalue')}"
        expected = ("ok", "KeyboardInterrupt", "TrialError", "WorkerLost", "UsageError")
        return outcome if outcome in expected else f"{outcome}: {reply.get('evalue')}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--times", type=int, default=50)
    parser.add_argument("names", nargs="*", default=list(OPERATIONS))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        kernel = Kernel(folder)
        for name in options.names:
            code, started = OPERATIONS[name], time.perf_counter()
            assert kernel.run(code) == "ok", kernel.last_reply
            seconds = time.perf_counter() - started
            kernel.run("%dltune reset\nbefore = state()")
            # Evenly on a log scale, since the caller's own work is crowded into the start.
            moments = [seconds * math.exp(random.uniform(-7, 0)) for _ in range(options.times)]
            interrupted = Counter(kernel.checked(f"interrupted({code!r}, {m})") for m in moments)
            killed = Counter(kernel.with_a_kill(code, seconds * share) for share in (0.2, 0.7))
            print(f"{name}: interrupted {dict(interrupted)}; killed {dict(killed)}", flush=True)
        kernel.manager.shutdown_kernel(now=True)


if __name__ == "__main__":
    main()
