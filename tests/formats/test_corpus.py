"""Other people's files, with the answers that came with them."""

import json

import pytest

import dlprof_jupyter as dl
from dlprof_jupyter.views import catalogue
from dlprof_jupyter.views.blocks import ViewOptions

pytestmark = pytest.mark.slow


def cases(folder):
    for name, expected in json.loads((folder / "expected.json").read_text()).items():
        yield name, dl.load(folder / name), expected


def totals(table):
    return {"calls": table["calls"].sum(), "total_ms": table["total_ms"].sum()}


def test_logs(corpus, subtests):
    nothing = {"calls": 0, "total_ms": 0}
    for name, profile, expected in cases(corpus / "verbose"):
        with subtests.test(name):
            onednn = profile.primitives.query("library == 'onednn'")
            assert totals(onednn) == pytest.approx({key: expected[key] for key in nothing})
            assert set(onednn["kind"]) == set(expected["by_kind"])
            for kind, sums in expected["by_kind"].items():
                found = totals(onednn[onednn["kind"] == kind])
                assert found == pytest.approx({"calls": sums["calls"], "total_ms": sums["ms"]})
            mkl = profile.primitives.query("library == 'mkl'")
            assert totals(mkl) == pytest.approx(expected.get("mkl", nothing))
            assert totals(profile.partitions) == pytest.approx(expected.get("graph", nothing))
            damaged = [number for damage in profile.damaged for number in damage.lines]
            assert damaged == expected.get("incomplete_exec_lines", [])
            assert onednn["flops"].notna().all()


def test_traces(corpus, subtests):
    for name, profile, expected in cases(corpus / "traces"):
        with subtests.test(name):
            counts, kernels = expected["complete_events_by_cat"], profile.kernels
            labels = counts.get("user_annotation", 0)
            assert profile.ops["calls"].sum() == expected["cpu_ops"] + labels
            assert kernels["calls"].sum() == expected["kernels"]
            assert kernels["total_ms"].sum() * 1000 == pytest.approx(expected["kernel_us"])
            nccl = totals(kernels[kernels["name"].str.contains("nccl", case=False)])
            assert nccl["calls"] == expected["nccl_kernels"]
            assert nccl["total_ms"] * 1000 == pytest.approx(expected["nccl_kernel_us"])
            assert kernels["message_bytes"].notna().any() == expected["has_collective_sizes"]
            steps = {
                f"ProfilerStep#{s.step}": s.total_ms * 1000 for s in profile.steps.itertuples()
            }
            assert steps == pytest.approx({s["name"]: s["dur_us"] for s in expected["steps"]})
            for fact in ("device", "world_size", "backend"):
                assert getattr(profile.environment, fact) == expected[fact]
            ranks = profile.events["rank"].dropna().unique().tolist()
            assert ranks == ([] if expected["rank"] is None else [expected["rank"]])
            operators = profile.ops[profile.ops["kind"] == "op"]
            assert operators["shapes"].str.contains(r"\d").any() == expected["has_shapes"]
            copies = sum(
                n
                for kind, n in counts.items()
                if "memcpy" in kind.lower() or "memset" in kind.lower()
            )
            assert (profile.events["kind"] == "copy").sum() == copies
            assert profile.phases["total_ms"].sum() == pytest.approx(profile.wall_ms)
            assert (profile.ops["self_ms"] >= 0).all()


def test_eight_ranks_together(corpus):
    profile = dl.load(sorted(corpus.glob("traces/dlrm-8gpu-*")))
    assert profile.ops.query("kind == 'op'").groupby("rank")["calls"].sum().tolist() == [1633] * 8


def test_every_file_can_be_drawn(corpus, subtests):
    for path in sorted([*corpus.glob("verbose/*.log"), *corpus.glob("traces/[ac-z]*.gz")]):
        if "dlrm" in path.name:
            continue
        with subtests.test(path.name):
            profile = dl.load(path)
            assert len(profile._repr_html_()) < 100_000
            for view, _ in catalogue.views_of(profile):
                assert catalogue.encoded(catalogue.build(profile, view, ViewOptions()))
