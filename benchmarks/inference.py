"""dl.optimize beside eager, torch.compile, ONNX Runtime and OpenVINO, each in its own process.

python -m benchmarks.inference [--lower] [--without-compile] [CASE...]

The peers get what a careful user would give them: an export for exactly these shapes, the better
of one thread and all, and no conversion of inputs or outputs. With --lower, we may use bf16 and
int8, are set against eager alone, and our quality is measured on data that the search never saw.
"""

import argparse
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import torch

import dlprof_jupyter as dl
from benchmarks import inference as importable
from benchmarks.inference_cases import CASES, model_of
from dlprof_jupyter.base.progress import Deadline
from dlprof_jupyter.optimization.engines.libraries import library
from dlprof_jupyter.trials.pool import Pool
from dlprof_jupyter.trials.timing import block_ms, least_ms_in_turns, sample, speedup_of

HELD_OUT = 128


class Tensors(torch.nn.Module):
    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs):
        return self.model(**dict(zip(self.names, inputs, strict=True))).to_tuple()


def onnxruntime_run(file, arrays, threads):
    runtime = library("onnxruntime")
    options = runtime.SessionOptions()
    options.intra_op_num_threads = threads
    # Spinning between calls would slow down the process whose turn is next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = runtime.InferenceSession(file, options)
    return partial(session.run, None, arrays)


def openvino_run(file, arrays, threads):
    options = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
    core = library("openvino").Core()
    compiled = core.compile_model(file, "CPU", {**options, "INFERENCE_NUM_THREADS": threads})
    request = compiled.create_infer_request()
    return partial(request.infer, arrays, share_inputs=True, share_outputs=True)


class Runner:
    def __init__(self, name: str, size: int, way: str, folder: Path) -> None:
        torch.set_grad_enabled(False)
        self.case = case = CASES[name]
        self.model, batch = model_of(case), case.data(case.name, size, 0)
        self.run, self.by_threads = partial(self.model, **batch), {}
        if way == "ours":
            dl.apply_remedies(model=self.model, saved=folder / "plan")
        elif way == "compile":
            torch._inductor.config.freezing = True
            self.run = partial(torch.compile(self.model), **batch)
        elif way != "eager":
            make = {"onnxruntime": onnxruntime_run, "openvino": openvino_run}[way]
            arrays = {key: one.numpy() for key, one in batch.items()}
            counts = {1, torch.get_num_threads()}
            self.by_threads = {n: make(folder / "peer.onnx", arrays, n) for n in counts}
            self.run = self.by_threads[1]
        sample(self.run, 0.1, fewest=2)

    def choose_threads(self) -> None:
        """With nothing else running: beside a process that still compiles, one thread would win."""
        if runs := list(self.by_threads.values()):
            times = least_ms_in_turns(runs)
            self.run = runs[times.index(min(times))]

    def block(self) -> float:
        return block_ms(self.run, 0.2)

    def answers(self, size: int) -> list[torch.Tensor]:
        case = self.case
        batches = (case.data(case.name, size, 1000 + n) for n in range(HELD_OUT // size))
        return [self.model(**one)[case.output].flatten(0, -2) for one in batches]


def times_of(name, size, ways, folder, with_answers):
    with Pool(Deadline(3600)) as pool:
        copies = {
            way: pool.host(partial(importable.Runner, name, size, way, folder)) for way in ways
        }
        for copy in copies.values():
            copy.start(importable.Runner.block)
        for copy in copies.values():
            copy.result()
        for copy in copies.values():
            copy.call(importable.Runner.choose_threads)
        times, deadline = {way: [] for way in ways}, Deadline(10)
        while (rounds := len(times["ours"])) < 11 or deadline.left:
            for way in ways[:: 1 if rounds % 2 else -1]:
                times[way].append(copies[way].call(importable.Runner.block))
        sides = ("eager", "ours") if with_answers else ()
        return times, [
            torch.cat(copies[way].call(importable.Runner.answers, size)) for way in sides
        ]


def measured(name: str, size: int, options: argparse.Namespace) -> float:
    case = CASES[name]
    model, batch = model_of(case), case.data(case.name, size, 0)
    job, ways = partial(model, **batch), ["eager", "ours"]
    if options.lower:
        # A job, so that there is something to calibrate on and to judge by.
        batches = [case.data(case.name, size, n) for n in range(max(4, 32 // size))]
        job = lambda: [model(**one) for one in batches]  # noqa: E731
    with tempfile.TemporaryDirectory() as place, torch.no_grad():
        folder, started = Path(place), time.perf_counter()
        allow = ("bf16", "int8") if options.lower else ()
        result = dl.optimize(job, None if options.lower else model, allow=allow, only=options.only)
        took = time.perf_counter() - started
        result.save(folder / "plan")
        if not options.lower:
            ways += ["onnxruntime", "openvino", *["compile"] * (not options.without_compile)]
            flat, inputs = Tensors(model, list(batch)).eval(), tuple(batch.values())
            torch.onnx.export(
                flat, inputs, folder / "peer.onnx", input_names=[*batch], verbose=False
            )
        times, answers = times_of(name, size, ways, folder, options.lower)

    def ratio(slow: str, fast: str) -> float:
        return speedup_of(list(zip(times[slow], times[fast], strict=True))).ratio

    figure = min(ratio(way, "ours") for way in ways if way != "ours")
    line = ", ".join(f"{way} {ratio('eager', way):.2f}x" for way in ways[1:])
    if answers and case.output == "logits":
        line += (
            f"; labels flipped {(answers[0].argmax(1) != answers[1].argmax(1)).float().mean():.1%}"
        )
    elif answers:
        line += f"; cosine {torch.cosine_similarity(*answers).mean():.4f}"
    print(
        f"{result}\n{name} × {size}: eager {statistics.median(times['eager']):.4g} ms; {line}; "
        f"{figure:.2f} of the best other, with {'+'.join(result.remedies)} after {took:.0f} s\n",
        flush=True,
    )
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lower", action="store_true")
    parser.add_argument("--without-compile", action="store_true")
    parser.add_argument("--only", type=lambda names: names.split(","), help="remedies to search")
    parser.add_argument("names", nargs="*", default=list(CASES))
    options = parser.parse_args()
    figures = [
        measured(name, size, options) for name in options.names for size in CASES[name].batches
    ]
    print(f"Geometric mean {statistics.geometric_mean(figures):.2f}, least {min(figures):.2f}")


if __name__ == "__main__":
    main()
