"""Runs in the kernel: a user's variables, and all that an operation must leave as it was."""

import hashlib
import os
import signal
import threading
import time
from contextlib import ExitStack, suppress

import psutil
import threadpoolctl  # noqa: F401  Importing it sets a variable.
import torch
from IPython import get_ipython

import dlprof_jupyter as dl
from dlprof_jupyter.optimization.engines.libraries import library


def trainer():
    layers = (torch.nn.Conv2d(3, 8, 3), torch.nn.Flatten(), torch.nn.Linear(288, 4))
    model, images = torch.nn.Sequential(*layers), torch.randn(4, 3, 8, 8)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)

    def step():
        optimizer.zero_grad()
        loss = model(images).square().mean()
        loss.backward()
        optimizer.step()
        return loss

    return step, model, optimizer


def optimized_cell():
    loop = "for _ in range(50): step()"
    get_ipython().run_cell_magic("dlopt", "--budget 40 --only fused_optimizer -o found", loop)
    globals().pop("found").undo()


@torch.no_grad()
def answer():
    return server(torch.ones(4, 3, 8, 8))


def answers_in(engine):
    """The first call exports the model."""
    with ExitStack() as stack:
        stack.callback(dl.apply_remedies(model=server, **{engine: True}))
        for _ in range(2000):
            answer()


def state():
    moments = [value for one in optimizer.state.values() for value in one.values()]
    gradients = [one.grad for one in model.parameters()]
    tensors = [*model.parameters(), *gradients, *moments, answer(), torch.get_rng_state()]
    return {
        "tensors": checksum(b"".join(one.detach().numpy().tobytes() for one in tensors)),
        "threads": (torch.get_num_threads(), torch.get_num_interop_threads()),
        "affinity": os.sched_getaffinity(0),
        "grad": torch.is_grad_enabled(),
        "patches": (torch.nn.Module.__call__, torch.Tensor.backward),
        "profiler": torch.autograd.profiler._is_profiler_enabled,
        "signal": signal.getsignal(signal.SIGURG),
        "our threads": [one.name for one in threading.enumerate() if "dlprof" in one.name],
        "children": psutil.Process().children(),
        # Inductor keeps its cache there, by design.
        "temporary": [n for n in os.listdir(os.environ["TMPDIR"]) if "torchinductor" not in n],
        "files": sorted(os.listdir()),
        "saved steps": len(dl.load("kept.dlprof").steps),
        **{f"${name}": value for name, value in os.environ.items()},
    }


def checksum(content):
    return hashlib.sha1(content).hexdigest()


def changes():
    """Since the last call."""
    global before
    earlier, before = before, state()
    names = sorted(earlier.keys() | before.keys())
    return {name: repr(before.get(name)) for name in names if earlier.get(name) != before.get(name)}


def interrupted(code, after):
    """Sent from inside, so that it cannot land between two cells."""
    global interrupt_seconds
    sent = []

    def send():
        sent.append(time.monotonic())
        os.kill(os.getpid(), signal.SIGINT)

    timer, python = threading.Timer(after, send), get_ipython().transform_cell(code)
    try:
        timer.start()
        exec(python, globals())
        timer.cancel()
        time.sleep(0.02)
    finally:
        timer.cancel()
        with suppress(RuntimeError):
            timer.join()
        interrupt_seconds = time.monotonic() - sent[0] if sent else 0
    assert not sent, "The interrupt was swallowed."


(step, model, optimizer), profiled = trainer(), trainer()[0]
server = trainer()[1].eval()
# Importing it turns its telemetry off, with variables that stay set.
library("openvino")
step()
with dl.record(full=True) as recording:
    for _ in range(100):
        profiled()
profile = recording.profile
profile.save("kept.dlprof")
before, interrupt_seconds = state(), 0
