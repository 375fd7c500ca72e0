import codecs
import gzip
import math

import pytest
from xopen import xopen

import dlprof_jupyter as dl
from dlprof_jupyter.formats import opening

from support.files import CONV, GEMM, HEADER, LOG, LOG_LINES, REORDER, line


@pytest.fixture
def load(tmp_path):
    def read(content):
        path = tmp_path / "run.log"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return dl.load(path)

    return read


def test_every_column(load):
    profile = load(LOG)
    rows = profile.primitives.set_index("kind")
    convolution = rows.loc["convolution"]
    assert convolution[["calls", "total_ms", "create_ms", "cache_misses"]].tolist() == [
        3,
        6,
        3.25,
        1,
    ]
    assert convolution["flops"] == 3 * 2 * 4 * 16 * 8 * 30 * 30 * 9
    assert convolution["bytes"] == 3 * 4 * (4 * 8 * 32 * 32 + 16 * 8 * 9 + 4 * 16 * 30 * 30)
    described = convolution[["direction", "implementation", "dtype", "post_ops"]].tolist()
    assert described == ["forward", "jit:avx2", "f32", "eltwise_relu"]
    assert rows.loc["reorder", ["layout", "bytes"]].tolist() == [
        "src:abcd dst:aBcd8b",
        3 * 6 * 32768,
    ]
    assert rows.loc["gemm", ["library", "total_ms", "flops"]].tolist() == ["mkl", 0.75, 6 * 2**18]
    assert math.isnan(profile.wall_ms)
    assert (profile.environment.onednn, profile.environment.intra_threads) == ("3.12.0", 2)
    assert (profile.stats.onednn_ms, profile.stats.mkl_ms) == (7.5, 0.75)


def each_line(pattern):
    return "".join(pattern.format(text, n) + "\n" for n, text in enumerate(LOG_LINES)).encode()


@pytest.mark.parametrize(
    "content",
    [
        LOG.replace("\n", "\r\n").encode(),
        LOG.replace("\n", "\r").encode(),
        LOG.rstrip().encode(),
        LOG.encode("utf-8-sig"),
        LOG.replace("\n", "\r\n").encode("utf-16"),
        codecs.BOM_UTF16_BE + LOG.encode("utf-16-be"),
        gzip.compress(LOG.encode()),
        gzip.compress(LOG.encode("utf-16")),
        b"caf\xe9 \xff\n" + LOG.encode(),
        b'{"loss": 0.5}\n' + LOG.encode(),
        each_line("\x1b[32m{}\x1b[0m"),
        each_line("2026-01-02T03:04:05.{1:07}Z {0}"),
        each_line("#15: {}  "),
        each_line("epoch {1}, loss 0.5, lr 1e-3\n{0}"),
        each_line(" 40%|###  | {1}/9\r{0}"),
        LOG.replace("\n", "").encode(),
    ],
    ids=range(16),
)
def test_logs_as_people_keep_them(load, content):
    assert load(content) == load(LOG)


@pytest.mark.parametrize(
    "text",
    [
        "mkldnn_verbose,exec,eltwise,jit:avx2,forward_inference,fdata:nchw,alg:r,mb2ic3ih4iw5,1.5",
        "mkldnn_verbose,exec,cpu,eltwise,j,forward_inference,data_f32::blocked:a:f0,alg:r,120,1.5",
        "dnnl_verbose,exec,cpu,eltwise,j,forward_training,data_f32::blocked:a:f0,,alg:r,2x60,1.5",
        "onednn_verbose,1.7e+12,exec,cpu,eltwise,j,forward_training,,,alg:r,2x60,1.5",
        "onednn_verbose,primitive,exec,gpu:0,eltwise,j,forward_training,,,alg:r,2x60,15e-1",
    ],
)
def test_every_generation(load, text):
    row = load(text).primitives.iloc[0]
    assert row[["kind", "direction", "total_ms", "flops"]].tolist() == [
        "eltwise",
        "forward",
        1.5,
        120,
    ]


@pytest.mark.parametrize(
    ("kind", "auxiliary", "problem", "flops"),
    [
        ("convolution", "", "g4mb2_ic8oc12_ih5oh5kh3_iw5ow5kw3", 2 * 2 * 12 * 2 * 25 * 9),
        ("convolution", "", "mb2_g4ic8oc12_iw9ow7kw3", 2 * 2 * 12 * 2 * 7 * 3),
        ("deconvolution", "", "mb2_ic8oc4_ih5oh11kh3_iw5ow11kw3", 2 * 2 * 4 * 8 * 25 * 9),
        ("inner_product", "", "mb8ic4ih2iw2oc3", 2 * 8 * 16 * 3),
        ("matmul", "", "b4m5n6k7", 2 * 4 * 5 * 6 * 7),
        ("matmul", "", "3x1x5x7:1x4x7x6", 2 * 12 * 5 * 6 * 7),
        ("brgemm", "bs:3 beta:0", "5x7:7x6", 2 * 3 * 5 * 6 * 7),
        ("sdpa", "", "2x3x10x8:2x3x8x12:2x3x12x4", 2 * 6 * 10 * 12 * (8 + 4)),
        ("gated_mlp", "", "mb2ic3oc5", 6 * 30),
        ("rnn", "alg:vanilla_lstm", "l1t10mb4sic64slc32dhc64dic64", 10 * 8 * 64 * 4 * 96),
        ("rnn", "alg:lbr_gru direction:bidirectional_sum", "l1t2mb1sic4slc4dic4dlc4", 768),
        ("pooling_v2", "", "mb2ic3_ih4oh2kh2_iw4ow2kw2", 2 * 3 * 4 * 4),
        ("batch_normalization", "flags:GCH", "mb2ic3ih4iw5", 240),
        ("batch_normalization", "flags:CH", "mb2ic3ih4iw5", 600),
        ("lrn", "", "mb2ic3ih1iw1ls5beta0.75", 13 * 6),
        ("softmax_v2", "axis:1", "4x6", 120),
        ("binary", "", "4x1:1x6", 24),
        ("reduction", "", "4x6:4x1", 24),
        ("resampling", "alg:resampling_linear", "mb1ic2_ih2oh4_iw2ow4", 8 * 32),
        ("concat", "axis:1", "2x2:2x2", 0),
        ("matmul", "", "*x7:7x6", math.nan),
        ("kind_of_tomorrow", "", "1x2", math.nan),
    ],
)
def test_flops_of_each_kind(load, kind, auxiliary, problem, flops):
    row = load(line(f"cpu,{kind},ref,forward_training,,,{auxiliary},{problem}", 2)).primitives.iloc[
        0
    ]
    assert (row["total_ms"], row["flops"]) == (2, pytest.approx(flops, nan_ok=True))


@pytest.mark.parametrize(
    ("call", "ms", "flops"),
    [
        ("ZGEMM(n,n,2,3,4,0x1,0x2,2,0x3,4,0x4,0x5,2) 1.50s", 1500, 8 * 24),
        ("SGEMM_BATCH(T,N,0x1,0x2,0x3,(nil),0x5) 2.00ms", 2, math.nan),
        ("SGEMM_BATCH_STRIDED(N,N,2,3,4,0x1,0x2,2,8,0x3,4,12,0x4,0x5,2,6,5) 2.00ms", 2, 240),
        ("SGEMM_PACK(A,N,2,3,4,0x1,0x2,2,0x3) 500.00ns", 0.0005, 0),
        ("SGEMV(t,5,6,0x1,0x2,5,0x3,1,0x4,0x5,1) 2.00ms", 2, 60),
        ("FFT(srfo256*4,input_strides:{0,1},desc:0x1) 2.00ms", 2, 2.5 * 256 * 8 * 4),
        ("DGETRF(4,4,0x1,4,0x2,0) 2.00ms", 2, math.nan),
    ],
)
def test_mkl_routines(load, call, ms, flops):
    row = load(f"MKL_VERBOSE {call} CNR:OFF Dyn:1 FastMM:1 TID:0  NThr:2\n" * 2).primitives.iloc[0]
    assert row[["total_ms", "flops"]].tolist() == pytest.approx([2 * ms, 2 * flops], nan_ok=True)


def test_lines_that_time_something_else_are_not_added(load):
    others = [
        "onednn_verbose,v1,graph,exec,cpu,100016,conv_post_ops,conv;relu,data:NCX,t,fpm:strict,b,9",
        "onednn_verbose,v1,primitive,exec:check,primitive,bad, very bad,src/a.cpp:12",
        "onednn_verbose,v1,primitive,exec:external,acl_kernel,1.5",
        line(CONV, 4, "create_nested:cache_miss"),
    ]
    profile = load(LOG + "\n".join(others))
    assert profile.primitives.equals(load(LOG).primitives)
    assert profile.partitions[["kind", "calls", "total_ms"]].values.tolist() == [
        ["conv_post_ops", 1, 9]
    ]
    assert not profile.damaged


@pytest.mark.parametrize("block_bytes", [1, 4 << 20])
def test_damaged_lines_are_reported_and_not_counted(load, monkeypatch, block_bytes):
    monkeypatch.setattr(opening, "BLOCK_BYTES", block_bytes)
    good = line(CONV, 2)
    bad = [line(CONV, time) for time in ("", "nan", "-1", "1_0", "2 [note]", "1e999")]
    bad += [line(REORDER, 1).rpartition(",")[0][:-8], good[:40], GEMM[:50]]
    profile = load("\n".join([good, *bad, good, "program output"]))
    assert profile.primitives["calls"].sum() == 2
    assert (profile.damaged[0].count, profile.damaged[0].lines) == (9, list(range(2, 11)))
    assert "9 damaged lines" in repr(profile)


def test_timestamps_give_the_wall_time(load):
    lines = [line(CONV, 2, stamp=1.7e12 + 10 * index) for index in range(500)]
    profile = load("\n".join([*HEADER, *lines, ""]))
    assert (profile.wall_ms, profile.primitives["calls"].tolist()) == (4992, [500])


@pytest.mark.parametrize(
    "prefix",
    [
        "[default{}]:",
        "[rank{}]: ",
        "[1,{}]<stdout>:",
        "[job@1,{}]<stdout>:",
        "[prterun-a.b-77@1,{}][a:78]<stdout>: ",
        "[{}]<stdout>:",
    ],
)
def test_ranks_are_kept_apart(load, prefix):
    profile = load("".join(f"{prefix.format(r)}{line(CONV, 1 + r)}\n" for r in (0, 1, 1, 0, 1)))
    assert profile.primitives[["rank", "calls", "total_ms"]].values.tolist() == [
        [0, 2, 2],
        [1, 3, 6],
    ]
    assert profile.stats.slowest_rank == 1


@pytest.mark.parametrize("suffix", ["gz", "bz2", "xz", "zst"])
def test_compressed_files_whole_and_cut_short(load, tmp_path, suffix):
    text = "".join(line(CONV, index) + "\n" for index in range(20_000))
    with xopen(tmp_path / f"packed.{suffix}", "wt", compresslevel=1, threads=0) as file:
        file.write(text)
    packed = (tmp_path / f"packed.{suffix}").read_bytes()
    assert load(packed) == load(text)
    profile = load(packed[: len(packed) // 2])
    assert 6000 < profile.primitives["calls"].sum() < 14_000
    assert "cut short" in profile.notes[0]


def test_a_suffix_does_not_decide_the_compression(tmp_path):
    (tmp_path / "unpacked.gz").write_text(LOG)
    assert dl.load(tmp_path / "unpacked.gz").stats.onednn_ms == 7.5


@pytest.mark.parametrize("kept", range(1, 8))
def test_a_log_cut_inside_its_last_number(load, kept):
    whole = "".join(line(CONV, time) + "\n" for time in ("0.0229492", "1.0918", "12.3501"))
    profile = load(whole + line(CONV, "123.456"[:kept]))
    is_cut = kept < 7
    assert profile.stats.onednn_ms == pytest.approx(13.4648492 if is_cut else 136.9208492)
    assert [one.lines for one in profile.damaged] == ([[4]] if is_cut else [])


def mkl_line(ms, worker, rows=32):
    return (
        GEMM.replace("250.00us", f"{ms:.2f}ms")
        .replace("TID:0", f"TID:{worker}")
        .replace("N,32,", f"N,{rows},")
    )


@pytest.mark.parametrize("repeats", [1, 50])
@pytest.mark.parametrize(
    ("lines", "ms"),
    [
        ([mkl_line(10, worker) for worker in range(8)], 10),
        ([mkl_line(10, 0)] * 8, 80),
        ([mkl_line(10 + worker, worker, 20 + worker) for worker in range(12)], 21),
        ([mkl_line(50, 0, 999), mkl_line(5, 0), mkl_line(10, 1)], 60),
    ],
)
def test_mkl_threads_side_by_side_are_not_added(load, lines, ms, repeats):
    profile = load("\n".join(lines * repeats) + "\n")
    assert profile.stats.mkl_ms == pytest.approx(ms * repeats)
    assert profile.primitives["total_ms"].sum() == pytest.approx(ms * repeats)
    assert profile.primitives["calls"].sum() == len(lines) * repeats
