"""The operators around the products: torch's time, ours, and that of one pass over their memory.

python -m benchmarks.kernels

The pass is torch's `neg` or `add` on the same tensors. No kernel can be much faster than that.
"""

import statistics
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch.nn import functional

import dlprof_jupyter as dl
from dlprof_jupyter.optimization.layers.winograd import TILES, winograd_conv2d
from dlprof_jupyter.trials.timing import least_ms_in_turns, sample

Run = Callable[[], object]
aten, LAST = torch.ops.aten, torch.channels_last
IMAGES = [(8, 96, 112, 112), (8, 24, 56, 56), (4, 256, 56, 56), (4, 1024, 14, 14), (16, 48, 24, 24)]
ROWS = [(512, 768), (6144, 128)]
LOGITS = [(700, 10_000), (256, 50_257)]
# The batch, channels and side of ResNet-50's 3 x 3 layers, and of a detector's head.
LAYERS = [(4, 64, 56), (4, 128, 28), (4, 256, 14), (4, 512, 7), (2, 256, 32), (2, 256, 8)]
# The batch, length, heads and features.
SEQUENCES = [(32, 32, 4, 32), (4, 128, 12, 64), (4, 384, 6, 64), (1, 2048, 4, 128)]


def cases() -> Iterator[tuple[str, Run, Run]]:
    for shape in IMAGES:
        for words, layout in (("contiguous", torch.contiguous_format), ("channels-last", LAST)):
            x, g = (torch.randn(shape).to(memory_format=layout) for _ in range(2))
            w, mean, variance = torch.rand(3, shape[1])
            norm = partial(aten.native_batch_norm, x, w, w, mean, variance, True, 0.1, 1e-5)
            yield f"Batch norm, {words}", norm, x.neg
            given = (g, x, w, mean, variance, w, w, True, 1e-5, [True] * 3)
            backward = partial(aten.native_batch_norm_backward, *given)
            yield f"Its backward pass, {words}", backward, partial(x.add, g)
            yield f"Max pooling, {words}", partial(functional.max_pool2d, x, 3, 2, 1), x.neg
            other = torch.contiguous_format if layout is LAST else LAST
            yield "A change of layout", partial(x.contiguous, memory_format=other), x.neg
    for shape in ROWS:
        x, g, w = torch.randn(shape), torch.randn(shape), torch.rand(shape[1])
        _, mean, scale = aten.native_layer_norm(x, shape[1:], w, w, 1e-5)
        given = (g, x, shape[1:], mean, scale, w, w, [True] * 3)
        both = partial(x.add, g)
        yield "Layer norm's backward pass", partial(aten.native_layer_norm_backward, *given), both
        softmax = partial(aten._softmax_backward_data, g, x.softmax(1), 1, x.dtype)
        yield "Softmax's backward pass", softmax, both
    for shape in LOGITS:
        x, labels = torch.randn(shape, requires_grad=True), torch.randint(shape[1], shape[:1])
        yield "Cross-entropy, both passes", partial(_loss, x, labels), partial(_twice, x.detach())


def _loss(logits: torch.Tensor, labels: torch.Tensor) -> object:
    return torch.autograd.grad(functional.cross_entropy(logits, labels), logits)


def _twice(logits: torch.Tensor) -> object:
    return logits.neg().neg()


def _tuned(run: Run) -> None:
    undo = dl.apply_remedies(tuned_kernels=True)
    sample(run, fewest=20)
    undo()


def _ms(run: Run, is_tuned: bool = False) -> float:
    undo = dl.apply_remedies(tuned_kernels=is_tuned)
    least = min(sample(run, 0.02, fewest=3))
    undo()
    return least


def _winograd_gain(batch: int, channels: int, side: int) -> float:
    shapes = ((batch, channels, side, side), (channels, channels, 3, 3))
    images, weight = (torch.randn(one, requires_grad=True) for one in shapes)
    images, last = (
        one.detach().to(memory_format=LAST).requires_grad_() for one in (images, weight)
    )

    def run(tile: int) -> object:
        given = (images, weight if tile else last)
        made = winograd_conv2d(*given, None, tile) if tile else functional.conv2d(*given, padding=1)
        return torch.autograd.grad(made, given, made.detach())

    direct, *ours = least_ms_in_turns([partial(run, tile) for tile in (0, *TILES)])
    return direct / min(ours)


def _attention(shape: tuple[int, ...], is_causal: bool) -> Run:
    given = [torch.randn(shape).transpose(1, 2).requires_grad_() for _ in range(3)]

    def run() -> object:
        made = functional.scaled_dot_product_attention(*given, is_causal=is_causal)
        return torch.autograd.grad(made, given, made.detach())

    return run


def _tuned_gain(run: Run) -> float:
    _tuned(run)
    plain, ours = map(min, zip(*((_ms(run), _ms(run, True)) for _ in range(5)), strict=True))
    return plain / ours


def _report(name: str, rival: str, gains: list[float]) -> None:
    print(
        f"{name}, both passes: {statistics.geometric_mean(gains):.2f}x over {rival}, "
        f"from {min(gains):.2f}x to {max(gains):.2f}x"
    )


def main() -> None:
    dl.apply_remedies(allocator=True)
    rows: dict[str, list[tuple[float, float]]] = {}
    for name, run, one_pass in cases():
        _tuned(run)
        rounds = [(_ms(run), _ms(run, is_tuned=True), _ms(one_pass)) for _ in range(5)]
        plain, ours, floor = map(min, zip(*rounds, strict=True))
        rows.setdefault(name, []).append((plain / ours, ours / floor))
    for name, found in rows.items():
        gain, passes = map(statistics.geometric_mean, zip(*found, strict=True))
        print(f"{name}: {gain:.2f}x over torch, and {passes:.1f} times a pass")
    _report("Winograd", "oneDNN's direct convolution", [_winograd_gain(*one) for one in LAYERS])
    runs = [_attention(shape, is_causal) for shape in SEQUENCES for is_causal in (False, True)]
    _report("Attention", "torch", list(map(_tuned_gain, runs)))


if __name__ == "__main__":
    main()
