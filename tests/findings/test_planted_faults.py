"""Faults that show only in times or on other machines, each beside its fixed profile."""

import math

import pytest
import torch

from dlprof_jupyter.profiles.facts import Loader, Setup, Usage

from support.findings import finding, op, planted, primitive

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


def with_workers(threads):
    setup = Setup(loaders=[Loader(dataset="Images", workers=2)])
    return used({"intra_threads": threads}, setup, worker_cpu_ms=1900, queued_ms=300)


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
    "bf16_unused": (planted(machine={"isa": AMX}), planted(IN_BF16, {"isa": AMX}), 360),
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


@pytest.mark.parametrize("id", CASES)
def test_the_fault_is_found_and_the_fix_silences_it(id):
    faulty, fixed, saving = CASES[id]
    assert finding(faulty, id).saving_ms == pytest.approx(saving, nan_ok=True)
    assert not finding(fixed, id)


def test_a_healthy_run_gets_no_advice():
    assert planted().findings == []
    assert planted(machine={"intra_threads": 16, "logical_cores": 16}).findings == []


def test_an_unknown_processor_gets_no_advice_on_bf16():
    for profile in (planted(machine={"isa": None}), planted(IN_BF16, {"isa": None})):
        assert profile.findings == []


def test_what_onednn_uses_counts_for_more_than_the_flags():
    assert not finding(planted(machine={"cpu_flags": "amx_bf16"}), "bf16_unused")
    assert finding(planted(machine={"isa": "AVX512", "cpu_flags": "amx_bf16"}), "bf16_unused")


def test_the_largest_saving_comes_first_and_an_unknown_one_last():
    profile = waiting(300, {"isa": AMX, **TWO_SOCKETS})
    assert [one.id for one in profile.findings] == ["bf16_unused", "data_wait", "across_sockets"]


def test_savings_leave_out_overhead_and_warmup():
    profile = planted(machine={"isa": AMX}, stats={"slowdown": 1.25, "recorded_share": 1.0})
    assert finding(profile, "bf16_unused").saving_ms == pytest.approx(360 / 1.25)
    profile.steps["total_ms"] = [550.0] + [50.0] * 9
    assert finding(profile, "bf16_unused").saving_ms == pytest.approx(360 / 1.25 / 2)


def test_the_wait_for_data_is_split():
    samples = {"decoding": 70, "reading": 10, "transforms": 15, "collating": 5}
    two_cores = {"usable_cores": 2, "intra_threads": 2}
    found = finding(waiting(600, two_cores, data_samples=samples, data_hotspot="f"), "data_wait")
    assert "decoding 70%, transforms 15%, reading 10%, collating 5%" in found.evidence
    variables = {"torch": torch, "loader": torch.utils.data.DataLoader(range(5), batch_size=2)}
    exec(found.code, variables)
    assert [batch.tolist() for batch in variables["loader"]] == [[0, 1], [2, 3], [4]]
    assert len(variables["loader"].dataset.items) == 5


def test_more_workers_get_cores_of_their_own():
    code = finding(waiting(600), "data_wait").code
    assert "num_workers=2" in code and code.endswith("torch.set_num_threads(6)")


@pytest.mark.parametrize(("python", "forks"), [("3.13.9", False), ("3.14.0rc1", True)])
def test_new_workers_can_find_a_dataset_from_the_notebook(python, forks):
    machine = {"python": python, "system": "Linux x86_64"}
    code = finding(waiting(600, machine), "data_wait").code
    assert ('multiprocessing_context="fork"' in code) == forks


def test_workers_that_restart_every_epoch():
    loader = Loader(dataset="Images", workers=2, starts=9, variable="not a name")
    code = finding(waiting(600, loaders=[loader]), "data_wait").code
    assert "\nloader = " in code and "persistent_workers=True" in code


def test_workers_are_not_blamed_for_what_other_programs_take():
    setup = Setup(loaders=[Loader(dataset="Images", workers=2)])
    profile = used(setup=setup, worker_cpu_ms=300, queued_ms=900)
    assert finding(profile, "competing_workers").saving_ms == pytest.approx(100)


def test_gpu_work_gets_no_cpu_advice():
    kernels = [{"name": "gemm", "calls": 10, "total_ms": 900}]
    tiny = [op("aten::add", 400, calls=50_000)]
    assert planted(tiny, {"isa": AMX}, kernels=kernels).findings == []
    on_gpu = [primitive("convolution", 400, "ocl:ref:any", engine="gpu")]
    assert planted([], source="log", primitives=on_gpu).findings == []
