"""Faults that show only in times or on other machines, as planted profiles."""

import math

from dlprof_jupyter.profiles.facts import Feed, Generation, Loader, Setup, Usage

from support.findings import line, op, planted, primitive

AMX = "Intel AVX-512 with float16, Intel DL Boost and bfloat16 support and Intel AMX"
IN_BF16 = [op("aten::mm", 900, flops=1e10, dtypes="c10::BFloat16, c10::BFloat16")]
SMALL = [op("aten::mm", 500, calls=12_000, bytes=None)]
TWO_SOCKETS = {"sockets": 2, "socket_cores": 4}
ZEN = {"cpu": "AMD EPYC", "cpu_flags": "avx2 avx512f"}
SGEMM = [primitive("gemm", 900, library="mkl", dtype="f32", op="aten::mm")]


def used(machine=(), setup=None, **usage):
    return planted(machine=machine, stats={"usage": Usage(**usage), "setup": setup})


def reordering(ms):
    reorder = primitive("reorder", ms, layout="src:abcd dst:aBcd8b")
    return planted(primitives=[reorder, primitive("convolution", 500)])


def packing(times):
    reorder = primitive("reorder", 200, calls=times, layout="src:abcd dst:ABcd8b8a")
    return planted(primitives=[reorder, primitive("convolution", 500)])


def convolving(implementation):
    return planted(primitives=[primitive("convolution", 400, implementation)])


def log_of(problems):
    calls = [
        primitive("convolution", 10, problem=problem, cache_misses=1, create_ms=2)
        for problem in problems
    ]
    return planted([], source="log", primitives=calls, steps=[])


def waiting(ms, machine=(), **setup):
    phases = {"data": ms, "forward": 1000 - ms}
    return planted(machine=machine, phases=phases, stats={"setup": Setup(**setup)})


def padded(computed):
    sizes = {"tokens": 300, "computed": computed, "when_trimmed": computed, "when_sorted": 400}
    feed = Feed(path="net", batches=10, batch_size=4, **sizes)
    return planted(stats={"feeds": [feed]}, modules=[{"path": "net", "forward_ms": 1000}])


def inferring(rows):
    steps = [{"step": n, "total_ms": 50, "kind": "inference", "samples": 1} for n in range(20)]
    return planted([op("aten::mm", 900, shapes=f"[[{rows}, 512], [512, 512]]")], steps=steps)


def decoding(recomputed=0, **rates):
    found = Generation(
        path="net",
        calls=1,
        decoded_tokens=10,
        recomputed_tokens=recomputed,
        prefill_ms=10,
        decode_ms=1000,
        step_ms=100,
        weight_type="float16",
        weights_per_s=rates,
    )
    steps = [{"step": 0, "start_ms": 0, "total_ms": 100, "kind": "decode", "recorded": True}]
    events = [
        {
            "name": "aten::mm",
            "kind": "op",
            "detail": "[]",
            "thread": "1",
            "depth": 0,
            "start_ms": 0,
            "total_ms": 50,
        }
    ]
    return planted(stats={"generation": found}, steps=steps, events=events)


def with_workers(threads):
    setup = Setup(loaders=[Loader(dataset="Images", workers=2)])
    return used({"intra_threads": threads}, setup, worker_cpu_ms=1900, queued_ms=300)


def applying(ms):
    lines = [line("frame.apply(clean, axis=1)", ms, call="pandas.DataFrame.apply")]
    return planted(phases={"other": ms, "forward": 1000 - ms}, lines=lines)


# The profile with the fault, the one without, and the saving.
CASES = {
    "reorders": (reordering(200), reordering(20), 100),
    "weight_reorders": (packing(10), packing(1), 150),
    "reference_kernels": (convolving("ref:any"), convolving("brg_conv_fwd:avx2"), 200),
    "changing_shapes": (
        log_of(f"mb1_ic8oc8_ih{n}oh{n}kh3" for n in range(20)),
        log_of(f"mb1_ic{n}oc8_ih9oh9kh3" for n in range(20)),
        20,
    ),
    "mkl_on_amd": (
        planted(machine=ZEN, primitives=SGEMM),
        planted(machine={**ZEN, "cpu": "Intel Xeon"}, primitives=SGEMM),
        math.nan,
    ),
    "bf16_unused": (planted(machine={"isa": AMX}), planted(IN_BF16, {"isa": AMX}), 540),
    "bf16_emulated": (planted(IN_BF16), planted(IN_BF16, {"isa": AMX}), 180),
    "tiny_operators": (
        planted([op("aten::add", 400, calls=50_000)]),
        planted([op("aten::add", 400, calls=500)]),
        200,
    ),
    "copies_around_products": (
        planted([op("aten::copy_", 500), op("aten::bmm", 300)]),
        planted([op("aten::copy_", 200), op("aten::bmm", 600)]),
        250,
    ),
    "page_faults": (
        used(step_page_faults=50_000, step_system_ms=160),
        used(step_page_faults=30, step_system_ms=160),
        150,
    ),
    "padding": (padded(1000), padded(440), 540),
    "batch_size": (inferring(8), inferring(512), 500),
    "cache_off": (decoding(recomputed=160), decoding(), 250),
    "slow_weights": (decoding(float16=1, float32=4), decoding(float16=1, float32=1.1), 300),
    "hot_line": (applying(400), applying(50), 200),
    "data_wait": (waiting(600), waiting(50), 300),
    "competing_workers": (with_workers(8), with_workers(6), 100),
    "too_many_threads": (used({"intra_threads": 32}, queued_ms=400), used(queued_ms=400), 100),
    "idle_cores": (
        planted(machine={"intra_threads": 2}, stats={"cpu_ms": 2000}),
        planted(machine={"intra_threads": 2, "world_size": 4}, stats={"cpu_ms": 2000}),
        337.5,
    ),
    "spinning_threads": (
        planted(SMALL),
        planted(SMALL, {"intra_threads": 1}, stats={"cpu_ms": 1000}),
        math.nan,
    ),
    "sleeping_threads": (planted(stats={"cpu_ms": 1500}), planted(), math.nan),
    "throttling": (used(throttled_ms=3200), used(throttled_ms=0), 100),
    "across_sockets": (planted(machine=TWO_SOCKETS), planted(machine={"sockets": 1}), math.nan),
    "memory_bound": (
        used(instructions=10**9, cycles=4 * 10**9, last_level_misses=3 * 10**7),
        used(instructions=10**10, cycles=4 * 10**9, last_level_misses=3 * 10**7),
        math.nan,
    ),
}
