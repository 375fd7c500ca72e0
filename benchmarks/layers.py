"""`dlprof_jupyter.nn` against the usual ways of writing the same things.

python -m benchmarks.layers [--quick] [focal] [small] [memory] [lamb] [norm]
"""

import multiprocessing
import resource
import sys
from collections.abc import Callable, Iterable
from functools import partial

import psutil
import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.workloads import build
from dlprof_jupyter import nn
from dlprof_jupyter.base.progress import Deadline
from dlprof_jupyter.trials.timing import block_ms, in_turns, race, sample

QUICK = "--quick" in sys.argv
ANCHORS, CLASSES = 600 if QUICK else 60_000, 264
Step = Callable[[], object]


def usual_focal_loss(
    inputs: Tensor, targets: Tensor, alpha: float = 0.25, gamma: float = 2, reduction: str = "none"
) -> Tensor:
    probability = inputs.sigmoid()
    entropy = functional.binary_cross_entropy_with_logits(inputs, targets, reduction="none")
    correct = probability * targets + (1 - probability) * (1 - targets)
    loss: Tensor = entropy * (1 - correct) ** gamma
    if alpha >= 0:
        loss = (alpha * targets + (1 - alpha) * (1 - targets)) * loss
    return loss if reduction == "none" else loss.sum() if reduction == "sum" else loss.mean()


class PlainLamb:
    """One parameter at a time, in place wherever the paper's algorithm allows."""

    def __init__(self, weights: Iterable[Tensor], lr: float = 1e-3, decay: float = 0.01) -> None:
        self.slots = [(w, torch.zeros_like(w), torch.zeros_like(w)) for w in weights]
        self.lr, self.decay, self.steps = lr, decay, 0

    @torch.no_grad()
    def step(self) -> None:
        self.steps += 1
        for weight, mean, square in self.slots:
            assert weight.grad is not None
            mean.mul_(0.9).add_(weight.grad, alpha=0.1)
            square.mul_(0.999).addcmul_(weight.grad, weight.grad, value=0.001)
            spread = (square / (1 - 0.999**self.steps)).sqrt_().add_(1e-6)
            update = (mean / (1 - 0.9**self.steps)).div_(spread).add_(weight, alpha=self.decay)
            weight_norm, update_norm = weight.norm().item(), update.norm().item()
            trust = weight_norm / update_norm if weight_norm and update_norm else 1
            weight.add_(update, alpha=-self.lr * trust)


def compare(title: str, usual: Step, ours: Step, target: str, seconds: float = 10) -> None:
    block = 0.01 if QUICK else 0.1
    sample(usual, 0.2, fewest=2)
    sample(ours, 0.2, fewest=2)
    timers = (partial(block_ms, step, block) for step in (usual, ours))
    result = race(
        in_turns(next(timers), next(timers)), Deadline(0.1 if QUICK else seconds), precision=0.03
    )
    times = f"{result.baseline_ms:.3g} ms | {result.candidate_ms:.3g} ms"
    print(f"| {title} | {times} | {result} | {target} |", flush=True)


def focal_step(
    loss: Callable[..., Tensor], rows: int, reduction: str = "sum", backward: bool = True
) -> Step:
    torch.manual_seed(0)
    logits = torch.randn(rows, CLASSES).sub_(4).requires_grad_(backward)
    targets = torch.empty(rows, CLASSES).bernoulli_(0.001)

    def step() -> None:
        logits.grad = None
        value = loss(logits, targets, reduction=reduction)
        if backward:
            # Detectors divide by the number of matches, so the upstream gradient is not one.
            (value.sum() / 37).backward()

    return step


def focal() -> None:
    size = f"{ANCHORS:,} x {CLASSES}"
    for reduction in ("sum", "none"):
        usual, ours = (
            focal_step(loss, ANCHORS, reduction)
            for loss in (usual_focal_loss, nn.sigmoid_focal_loss)
        )
        compare(f"Focal loss, {size}, {reduction}", usual, ours, "5×", 20)
        if not QUICK:
            compiled = focal_step(torch.compile(usual_focal_loss), ANCHORS, reduction)
            compare(f"Focal loss, {size}, {reduction}, against torch.compile", compiled, ours, "1×")


def small() -> None:
    for rows in (1,) if QUICK else (1, 16, 256):
        for reduction in ("sum", "none"):
            for backward in (True, False):
                usual, ours = (
                    focal_step(loss, rows, reduction, backward)
                    for loss in (usual_focal_loss, nn.sigmoid_focal_loss)
                )
                title = f"Focal loss, {rows} x {CLASSES}, {reduction}"
                compare(title if backward else f"{title}, forward only", usual, ours, "1×", 2)


def peak_megabytes(loss: Callable[..., Tensor], reduction: str) -> float:
    """Above what the logits and targets hold. Call it in a fresh process."""
    focal_step(loss, 8, reduction)()
    step = focal_step(loss, ANCHORS, reduction)
    before: int = psutil.Process().memory_info().rss
    step()
    unit = 1 if sys.platform == "darwin" else 1024
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit - before) / 1e6


def memory() -> None:
    for reduction in ("sum",) if QUICK else ("sum", "none"):
        peaks = []
        for loss in (usual_focal_loss, nn.sigmoid_focal_loss):
            # A child of this process would inherit its peak; a child of the fork server does not.
            with multiprocessing.get_context("forkserver").Pool(1) as pool:
                peaks.append(pool.apply(peak_megabytes, (loss, reduction)))
        figures = f"{peaks[0]:.0f} MB | {peaks[1]:.0f} MB | {peaks[0] / max(peaks[1], 1):.1f}× less"
        print(f"| Focal loss, peak memory above its inputs, {reduction} | {figures} | 2× |")


def lamb() -> None:
    for name in ("mobilenet_v2",) if QUICK else ("resnet50", "bert", "mobilenet_v2"):
        steps = []
        for optimizer in (PlainLamb, nn.Lamb):
            weights = list(build(name).model.parameters())
            for weight in weights:
                weight.grad = torch.randn_like(weight)
            steps.append(optimizer(weights).step)
        compare(f"LAMB, {name}", steps[0], steps[1], "5×" if name == "bert" else "3×")


def norm() -> None:
    shape = (2, 256, *[8 if QUICK else 64] * 2)
    images, skipped = (torch.randn(shape, requires_grad=True) for _ in range(2))
    upstream, plain = torch.ones(shape), nn.FrozenBatchNorm2d(256)

    def usual(x: Tensor) -> Tensor:
        scale = plain.weight * (plain.running_var + plain.eps).rsqrt()
        return x * scale[:, None, None] + (plain.bias - plain.running_mean * scale)[:, None, None]

    def step(forward: Callable[..., Tensor], *inputs: Tensor) -> Step:
        return lambda: torch.autograd.grad(forward(*inputs), inputs, upstream)

    compare("Frozen batch norm", step(usual, images), step(plain, images), "1×")
    ends = (lambda x, other: usual(x).add_(other).relu_(), nn.FrozenBatchNorm2d(256, relu=True))
    compare("With a residual and a ReLU", *(step(one, images, skipped) for one in ends), "1×")


def main() -> None:
    parts = {part.__name__: part for part in (focal, small, memory, lamb, norm)}
    print("| Case | Usual | Ours | Gain (95% interval) | Target |\n| --- | --- | --- | --- | --- |")
    for name in [word for word in sys.argv[1:] if word != "--quick"] or parts:
        parts[name]()


if __name__ == "__main__":
    main()
