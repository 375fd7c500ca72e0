"""In the worker: this machine's peak arithmetic for each type, and its bandwidth at each size."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch.nn import functional

from dlprof_jupyter.machine.caches import Cache, read_caches
from dlprof_jupyter.machine.memory import free_bytes
from dlprof_jupyter.projection.roofline import Ceilings, Level
from dlprof_jupyter.torch_compat.kernels import int8_product
from dlprof_jupyter.trials.timing import sample

_PROBE_SECONDS = 0.02
_LEAST_BYTES = 256 << 20
# Enough work in one call to hide its dispatch.
_BYTES_PER_CALL = 8 << 20


def measure_ceilings(_: str) -> Ceilings:
    threads = torch.get_num_threads()
    with torch.no_grad():
        peaks = {
            name: _peak(name) for name in ("float32", "float64", "bfloat16", "float16", "int8")
        }
        one = torch.ones(1)
        overhead = _fastest(lambda: [one.add(one) for _ in range(50)]) / 50
        caches = read_caches()
        largest, is_beyond_caches = largest_working_set(caches, threads, free_bytes())
        memory = torch.ones(largest // 4)
        sizes = [size for power in range(14, 31) if (size := threads << power) < largest * 0.7]
        curve = [(size, _bandwidth(memory, size, threads)) for size in (*sizes, largest)]
    # A working set fits wherever a larger one does.
    curve = [(size, max(rate for _, rate in curve[n:])) for n, (size, _) in enumerate(curve)]
    levels, previous = [], 0
    for cache in caches:
        capacity = cache.capacity(threads)
        inside = [rate for size, rate in curve if 2 * previous < size <= capacity]
        if inside:
            levels.append(Level(cache.name, capacity, inside[0]))
        previous = capacity
    levels.append(Level("Memory", None, curve[-1][1] if is_beyond_caches else math.nan))
    known = {name: peak for name, peak in peaks.items() if peak}
    return Ceilings(threads, known, tuple(levels), tuple(curve), 1e3 * overhead)


def largest_working_set(caches: Sequence[Cache], threads: int, free: int) -> tuple[int, bool]:
    """Its bytes, and whether the free memory allows one that the caches cannot serve."""
    # A level need not hold a copy of the one before it, so they add up.
    cached = sum(cache.capacity(threads) for cache in caches)
    size = min(max(_LEAST_BYTES, 4 * cached), free // 4)
    return size, size >= 2 * cached


def _fastest(run: Callable[[], object], seconds: float = _PROBE_SECONDS) -> float:
    return min(*sample(run), *sample(run, seconds)) / 1e3


def _peak(name: str) -> float:
    """The best of MKL's and oneDNN's kernels, on sizes that grow while they stay quick."""
    dtype, best = getattr(torch, name), 0.0

    def product(size: int) -> tuple[Callable[[], object], float]:
        square = torch.rand(size, size).mul(4).to(dtype)
        multiply = int8_product if name == "int8" else torch.mm
        return partial(multiply, square, square), 2 * size**3

    def convolution(size: int) -> tuple[Callable[[], object], float]:
        images = torch.rand(max(1, size**2 >> 16), 28, 28, 128).to(dtype).permute(0, 3, 1, 2)
        weight = torch.rand(128, 3, 3, 128).to(dtype).permute(0, 3, 1, 2)
        flops = 2 * len(images) * 26 * 26 * weight.numel()
        return partial(functional.conv2d, images, weight), flops

    for kernel in (product, convolution) if name in ("float32", "bfloat16") else (product,):
        for size in (128, 512, 1024, 2048, 4096):
            try:
                run, flops = kernel(size)
                seconds = _fastest(run, _PROBE_SECONDS if size > 128 else 0)
            except RuntimeError:
                break
            best = max(best, flops / seconds)
            if seconds > _PROBE_SECONDS / 5:
                break
    return best


def _bandwidth(memory: torch.Tensor, size: int, threads: int) -> float:
    """Bytes a second on a working set of `size`: the better of reading it, and of updating it."""
    part = memory[: size // 4 // (2 * threads) * 2 * threads]
    passes = max(1, _BYTES_PER_CALL * threads // size)
    # Each thread goes over its own share again and again, within one call.
    repeated = part.view(threads, 1, -1).expand(threads, passes, -1)
    reading = passes * size / _fastest(partial(repeated.sum, 2), _PROBE_SECONDS / 4)
    first, second = part.view(threads, 2, -1).unbind(1)
    updating = 1.5 * size / _fastest(partial(first.mul_, second), _PROBE_SECONDS / 4)
    return max(reading, updating)
