import csv
import errno
import gzip
import json
import os
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pandas as pd
import pytest

import dlprof_jupyter as dl
from dlprof_jupyter.profiles.tables import from_rows

from support.files import CONV, LOG, line, trace


def loaded(tmp_path, text):
    (tmp_path / "source").write_text(text)
    return dl.load(tmp_path / "source")


def test_every_kind_of_profile_loads_back_equal(tmp_path, profile):
    with dl.record() as empty:
        pass
    ranked = "".join(f"[rank{rank}]:{line(CONV, 1)}\n" for rank in range(2))
    for original in (
        profile,
        empty.profile,
        *(loaded(tmp_path, t) for t in (LOG, trace(1), ranked)),
    ):
        original.save(tmp_path / "saved")
        again = dl.load(tmp_path / "saved")
        assert again == original
        assert repr(again) == repr(original)
    assert again != profile


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_profile_of_each_format_still_opens(version):
    profile = dl.load(Path(__file__).parents[1] / "fixtures" / f"format-{version}.dlprof")
    assert profile.call_sites.empty == profile.dataflow.empty == (version == 1)
    assert profile.lines.empty == (version < 3)
    assert profile.name == "four steps"
    assert len(profile.steps) == 4
    assert profile.ops.query("name == 'aten::conv2d'")["calls"].sum() == 8
    assert profile.phases["total_ms"].sum() == pytest.approx(profile.wall_ms)
    for table in (profile.primitives, profile.modules, profile.memory, profile.events):
        assert len(table)


def test_a_full_disk_leaves_the_old_file(tmp_path, profile, monkeypatch):
    def fail(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    (tmp_path / "kept").write_text("old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(dl.DlprofError, match="kept: No space"):
        profile.save(tmp_path / "kept")
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("kept", "old")]


def test_a_killed_save_leaves_only_the_old_file(tmp_path):
    try:
        os.close(os.open(tmp_path, os.O_TMPFILE | os.O_WRONLY))
    except (AttributeError, OSError):
        pytest.skip("this file system has no files without names")
    (tmp_path / "kept").write_text(LOG)
    script = """
import os, signal, sys, dlprof_jupyter as dl
os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
dl.load(sys.argv[1]).save(sys.argv[1])
"""
    killed = subprocess.run([sys.executable, "-c", script, tmp_path / "kept"])
    assert killed.returncode == -signal.SIGKILL
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("kept", LOG)]


def test_where_drafts_need_names_a_later_save_removes_old_ones(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    old, in_use, other = (tmp_path / f".dlprof-{part}.tmp" for part in ("a" * 12, "b" * 12, "mine"))
    for file in (old, in_use, other):
        file.touch()
    for file in (old, other):
        os.utime(file, (0, 0))
    profile = loaded(tmp_path, LOG)
    profile.save(tmp_path / "source")
    assert dl.load(tmp_path / "source") == profile
    assert set(tmp_path.iterdir()) == {in_use, other, tmp_path / "source"}


def test_an_export_that_runs_out_of_room_replaces_no_file(tmp_path, profile, monkeypatch):
    full = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    (tmp_path / "run.csv").write_text("old")
    monkeypatch.setattr(os, "fsync", mock.Mock(side_effect=[None, full]))
    with pytest.raises(dl.DlprofError, match="No space"):
        profile.export(tmp_path / "run.csv")
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("run.csv", "old")]


def test_unusable_targets_are_explained(tmp_path, profile):
    log = loaded(tmp_path, LOG)
    for attempt, cause in [
        (lambda: profile.save(tmp_path), "is a folder"),
        (lambda: profile.save(tmp_path / "no" / "file"), "does not exist"),
        (lambda: profile.save(os.devnull), "not a regular file"),
        (lambda: profile.export(tmp_path / "x.pdf"), "does not show a format"),
        (lambda: profile.export(tmp_path / "x", "pdf"), "Choose from"),
        (lambda: log.export(tmp_path / "x.json"), "no timeline"),
        (lambda: loaded(tmp_path, trace()).export(tmp_path / "x", "benchdnn"), "no oneDNN call"),
    ]:
        with pytest.raises(dl.DlprofError, match=cause):
            attempt()


def test_csv_holds_every_table(tmp_path, profile):
    profile = replace(profile, lines=from_rows("lines", [{"code": "=1+1"}]))
    written = profile.export(tmp_path / "run.csv")
    assert pd.read_csv(tmp_path / "run-lines.csv")["code"].tolist() == ["'=1+1"]
    assert {Path(path).name for path in written} == {
        "run.csv",
        "run-lines.csv",
        *(f"run-{name}.csv" for name in ("primitives", "phases", "modules", "steps", "memory")),
    }
    ops = pd.read_csv(tmp_path / "run.csv")
    assert ops["self_ms"].tolist() == pytest.approx(profile.ops["self_ms"].tolist())
    assert ops["flops"].sum() == profile.ops["flops"].sum()


@pytest.mark.parametrize("name", ["=1+1", "+1", "-1", "@SUM(A1)", " =1", "\t=1"])
def test_csv_names_are_never_formulas(tmp_path, name):
    loaded(tmp_path, trace(name=name)).export(tmp_path / "out.csv")
    for file, column in (("out.csv", "name"), ("out-kernels.csv", "op")):
        with (tmp_path / file).open(newline="") as rows:
            assert f"'{name}" in [row[column] for row in csv.DictReader(rows)]


def test_a_chrome_trace_nests_primitives_under_operators(tmp_path, profile):
    profile.export(tmp_path / "trace.json.gz")
    records = json.loads(gzip.decompress((tmp_path / "trace.json.gz").read_bytes()))["traceEvents"]
    open_spans, parents = {}, {}
    for span in (record for record in records if record["ph"] == "X"):
        start, end = round(span["ts"] * 1000), round((span["ts"] + span["dur"]) * 1000)
        stack = open_spans.setdefault(span["tid"], [])
        while stack and stack[-1][1] <= start:
            stack.pop()
        assert not stack or end <= stack[-1][1], span
        if span["cat"] in ("onednn", "mkl"):
            parents.setdefault(span["name"], set()).add(stack[-1][0])
        stack.append((span["name"], end))
    assert parents["convolution"] == {"aten::mkldnn_convolution", "aten::convolution_backward"}
    assert parents["gemm"] == {"aten::addmm", "aten::mm"}


def test_benchdnn_gets_one_file_per_driver(tmp_path):
    hostile = line(CONV + " --batch=x", 1) + "\n" + line(CONV.replace("mb4", "--mode=C"), 1)
    others = [
        "cpu,pooling,jit,backward_data,diff_src:f32::blocked:acdb::f0 "
        "diff_dst:f32::blocked:acdb::f0,,alg:pooling_avg_exclude_padding,mb2ic16_ih14oh7kh2sh2dh0ph0",
        "cpu,binary,jit,undef,src:f32::blocked:ab::f0 src:bf16::blocked:ba::f0 "
        "dst:f32::blocked:ab::f0,,alg:binary_add,4x6:1x6",
    ]
    text = LOG + hostile + "".join(f"\n{line(body, 1)}" for body in others)
    loaded(tmp_path, text).export(tmp_path / "batches", "benchdnn")
    common = "--reset --allow-enum-tags-only=0 "
    cases = {
        file.stem: {
            row.removeprefix(common) for row in file.read_text().splitlines() if row[0] != "#"
        }
        for file in (tmp_path / "batches").iterdir()
    }
    assert cases == {
        "conv": {
            "--dir=FWD_B --dt=f32:f32:f32 --stag=aBcd8b --wtag=ABcd8b8a --dtag=aBcd8b --alg=direct "
            "--attr-post-ops=relu mb4_ic8oc16_ih32oh30kh3sh1dh0ph0_iw32ow30kw3sw1dw0pw0"
        },
        "reorder": {"--sdt=f32 --ddt=bf16 --stag=abcd --dtag=aBcd8b 4x8x32x32"},
        "pool": {"--dir=BWD_D --dt=f32:f32 --tag=acdb --alg=avg_np mb2ic16_ih14oh7kh2sh2dh0ph0"},
        "binary": {"--sdt=f32:bf16 --ddt=f32 --stag=ab:ba --dtag=ab --alg=ADD 4x6:1x6"},
    }
