import bz2
import gzip
import json
import lzma
import os

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import dlprof_jupyter as dl
from dlprof_jupyter.formats import opening, verbose_log

from support.files import CONV, GEMM, HEADER, LOG, REORDER, event, line, trace

reusing_a_file = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])

REFUSED = {
    "is empty": b"",
    "it is empty": b" \n\n",
    "binary": bytes(range(256)) * 4,
    "zip archive": b"PK\x03\x04rest",
    "no oneDNN or MKL verbose lines": b"hello\n",
    "no timed calls": "\n".join(HEADER).encode(),
    "calls are damaged, from line 1": line(CONV, "").encode(),
    "not like a Kineto trace": b'{"cells": []}',
    "not a Kineto trace": b'{"traceEvents": 3}',
    "no PyTorch operators": b'{"traceEvents": []}',
    "trace that was cut short": trace().encode()[:900],
    "compressed data was cut short": gzip.compress(trace().encode())[:-30],
    "compressed data is damaged": gzip.compress(LOG.encode())[:-8] + bytes(8),
    "compressed data is damaged .": lzma.compress(LOG.encode())[:40] + bytes(400),
    "its compressed data was cut short": bz2.compress(LOG.encode())[:-30],
    "damaged trace": trace().replace('"pid":', '"pid"', 1).encode(),
    "nested deeper": b'{"traceEvents": [], "x": ' + b"[" * 200_000,
    "nest deeper than the limit": json.dumps(
        [event("a", n, 5000 - 2 * n) for n in range(1500)]
    ).encode(),
    "format 99, newer": gzip.compress(b"dlprof-jupyter profile 99\n{}"),
    "damaged saved profile": gzip.compress(b"dlprof-jupyter profile 1\n{}"),
    "line 2 is longer": b"a\n" + b"x" * (21 << 20),
    "expands more than": gzip.compress(b"\n" * (70 << 20)),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_one_message_names_the_file_and_the_cause(tmp_path, cause):
    (tmp_path / "given.dat").write_bytes(REFUSED[cause])
    with pytest.raises(dl.DlprofError, match=rf"^Cannot read .*given\.dat: .*{cause}.*$"):
        dl.load(tmp_path / "given.dat")


def test_paths_that_cannot_be_read(tmp_path):
    for path, cause in [
        (tmp_path / "missing", "No such file"),
        (tmp_path, "holds no trace"),
        (os.devnull, "not a regular file"),
        ([], "empty"),
        (3, "needs a path"),
    ]:
        with pytest.raises(dl.DlprofError, match=cause):
            dl.load(path)


def test_a_log_and_a_trace_do_not_mix(tmp_path):
    (tmp_path / "a").write_text(LOG)
    (tmp_path / "b").write_text(trace())
    with pytest.raises(dl.DlprofError, match="one at a time"):
        dl.load([tmp_path / "a", tmp_path / "b"])


def test_a_broken_rank_is_not_passed_over(tmp_path):
    (tmp_path / "rank0.json").write_text(trace(0))
    (tmp_path / "rank1.json.gz").write_bytes(gzip.compress(trace(1).encode())[:-8] + bytes(8))
    with pytest.raises(dl.DlprofError, match="rank1"):
        dl.load(tmp_path)


def test_size_limits(tmp_path, monkeypatch):
    monkeypatch.setattr(opening, "MOST_BYTES_AT_ONCE", 1000)
    monkeypatch.setattr(verbose_log, "MOST_DISTINCT_CALLS", 2)
    for content in (trace().encode(), gzip.compress(trace().encode()), LOG.encode()):
        (tmp_path / "large").write_bytes(content)
        with pytest.raises(dl.DlprofError, match="the limit of"):
            dl.load(tmp_path / "large")


@reusing_a_file
@given(
    calls=st.lists(st.tuples(st.sampled_from([CONV, REORDER]), st.integers(0, 10**6)), min_size=1),
    noise=st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0_[{")),
    stamped=st.booleans(),
    block_bytes=st.sampled_from([300, 5000]),
)
@pytest.mark.slow
def test_totals_do_not_depend_on_noise_or_blocks(
    tmp_path, monkeypatch, calls, noise, stamped, block_bytes
):
    monkeypatch.setattr(opening, "BLOCK_BYTES", block_bytes)
    lines = [
        f"{noise[: index % 7]}"
        + line(body, f"{us / 1000:g}", stamp=1.7e12 + 2000 * index if stamped else None)
        + f"\n{GEMM}\n"
        for index, (body, us) in enumerate(calls)
    ]
    (tmp_path / "log").write_text("start\n" + "".join(lines), encoding="utf-8")
    profile = dl.load(tmp_path / "log")
    assert profile.primitives["calls"].sum() == 2 * len(calls)
    assert profile.stats.onednn_ms == pytest.approx(sum(us for _, us in calls) / 1000)
    assert not profile.damaged


@reusing_a_file
@given(
    kind=st.sampled_from(["log", "trace", "saved"]),
    edits=st.lists(
        st.tuples(st.floats(0, 1), st.integers(0, 9), st.binary(max_size=4)), max_size=4
    ),
)
@pytest.mark.slow
def test_any_damage_gives_a_profile_or_our_error(tmp_path, kind, edits):
    path = tmp_path / "file"
    path.write_text(LOG if kind == "log" else trace())
    if kind == "saved":
        dl.load(path).save(path)
    content = gzip.decompress(path.read_bytes()) if kind == "saved" else path.read_bytes()
    for where, removed, added in edits:
        at = int(where * len(content))
        content = content[:at] + added + content[at + removed :]
    path.write_bytes(content)
    try:
        profile = dl.load(path)
    except dl.DlprofError as error:
        assert str(path) in str(error)
    else:
        assert repr(profile)
