"""Faults that show only in times or on other machines, each beside its fixed profile."""

import math

import pytest
from torch.utils.data import DataLoader

from dlprof_jupyter.profiles.facts import Loader, Setup

from support.findings import accepted, finding, op, planted, primitive
from support.planted_faults import AMX, CASES, IN_BF16, TWO_SOCKETS, used, waiting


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


@pytest.mark.parametrize(
    ("isa", "support"),
    [
        ("Intel AVX2", "none"),
        ("Intel AVX2 with Intel DL Boost", "none"),
        ("Intel AVX-512 with Intel DL Boost", "none"),
        ("Intel AVX2 with Intel DL Boost, float16 and bfloat16 support", "converts"),
        (
            "Intel AVX2 with Intel DL Boost, float16 and bfloat16 support (preview support)",
            "converts",
        ),
        ("Intel AVX-512 with Intel DL Boost and bfloat16 support", "computes"),
        ("Intel AVX-512 with Intel DL Boost and bfloat16 support on Ymm/Zmm", "computes"),
        ("Intel AVX-512 with float16, Intel DL Boost and bfloat16 support ", "computes"),
        ("Intel AVX 10.1", "computes"),
        ("Intel AVX10.2", "computes"),
        ("Intel AVX10.1 and Intel AMX with bfloat16 and 8-bit integer support", "computes"),
    ],
)
def test_bf16_is_advised_only_where_the_processor_computes_in_it(isa, support):
    assert bool(finding(planted(machine={"isa": isa}), "bf16_unused")) == (support == "computes")
    emulated = finding(planted(IN_BF16, {"isa": isa}), "bf16_emulated")
    assert bool(emulated) == (support != "computes")
    assert bool(emulated and "only convert" in emulated.evidence) == (support == "converts")


@pytest.mark.parametrize(
    ("kind", "implementation"),
    [("rnn", "ref"), ("concat", "ref:any"), ("sum", "ref:any"), ("convolution", "ref_fused:any")],
)
def test_onednns_ordinary_code_is_no_fallback(kind, implementation):
    profile = planted(primitives=[primitive(kind, 400, implementation)])
    assert not finding(profile, "reference_kernels")


@pytest.mark.parametrize(
    ("kind", "facts"),
    [
        ("softmax", {}),
        ("matmul", {}),
        ("convolution", {"layout": "src:acdb wei:abcd dst:acdb"}),
        ("convolution", {"problem": "mb8_ic4oc4_ih1oh1kh1sh1dh0ph0_iw9ow7kw3sw1dw0pw0"}),
    ],
)
def test_no_saving_is_promised_where_channels_last_changes_nothing(kind, facts):
    profile = planted(primitives=[primitive(kind, 400, "ref:any", **facts)])
    found = finding(profile, "reference_kernels")
    assert found.remedy is None
    assert math.isnan(found.saving_ms)
    assert all(line.startswith("#") for line in found.code.splitlines())


def test_the_largest_saving_comes_first_and_an_unknown_one_last():
    profile = waiting(300, {"isa": AMX, **TWO_SOCKETS})
    assert [one.id for one in profile.findings] == ["bf16_unused", "data_wait", "across_sockets"]


def test_savings_leave_out_overhead_and_warmup():
    profile = planted(machine={"isa": AMX}, stats={"slowdown": 1.25, "recorded_share": 1.0})
    assert finding(profile, "bf16_unused").saving_ms == pytest.approx(540 / 1.25)
    profile.steps["total_ms"] = [550.0] + [50.0] * 9
    assert finding(profile, "bf16_unused").saving_ms == pytest.approx(540 / 1.25 / 2)


def test_the_wait_for_data_is_split():
    samples = {"decoding": 70, "reading": 10, "transforms": 15, "collating": 5}
    two_cores = {"usable_cores": 2, "intra_threads": 2}
    found = finding(waiting(600, two_cores, data_samples=samples, data_hotspot="f"), "data_wait")
    assert "decoding 70%, transforms 15%, reading 10%, collating 5%" in found.evidence
    cached = accepted(found)["CachedItems"](range(5))
    assert [one.tolist() for one in DataLoader(cached, 2)] == [[0, 1], [2, 3], [4]]
    assert len(cached.items) == 5


def test_more_workers_get_cores_of_their_own():
    code = finding(waiting(600), "data_wait").code
    assert "num_workers=2" in code and "torch.set_num_threads(6)" in code


@pytest.mark.parametrize(("python", "forks"), [("3.13.9", False), ("3.14.0rc1", True)])
def test_new_workers_can_find_a_dataset_from_the_notebook(python, forks):
    machine = {"python": python, "system": "Linux x86_64"}
    code = finding(waiting(600, machine), "data_wait").code
    assert ('multiprocessing_context="fork"' in code) == forks


def test_workers_that_restart_every_epoch():
    loader = Loader(dataset="Images", workers=2, starts=9, variable="not a name")
    code = finding(waiting(600, loaders=[loader]), "data_wait").code
    assert "not a name" not in code and "persistent_workers=True" in code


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
