import json
import sys

import pytest
import torch
from torch.nn import functional

import dlprof_jupyter as dl
from dlprof_jupyter.analysis.library_calls import LibraryCall
from dlprof_jupyter.formats.verbose_lines import Timed, parse
from dlprof_jupyter.projection.primitives import layouts, problems, reissue
from dlprof_jupyter.projection.primitives.reissue import call_of, replay_primitive

pytestmark = pytest.mark.skipif(
    not (torch.backends.mkldnn.is_available() and torch.backends.mkl.is_available()),
    reason="needs oneDNN and MKL",
)

GIGABYTE = 1 << 30
SHAPE = "mb2_ic16oc32_ih14oh14kh3sh1dh0ph1_iw14ow14kw3sw1dw0pw1"


def onednn(kind, problem, operands, propagation="undef", attributes="", auxiliary=""):
    """`operands` are written as `src:f32:abcd`."""
    parts = (operand.split(":") for operand in operands.split())
    descriptors = " ".join(f"{name}:{dtype}::blocked:{tag}::f0" for name, dtype, tag in parts)
    fields = (kind, "jit", propagation, descriptors, attributes, auxiliary, problem)
    return parse(f"onednn_verbose,v1,primitive,exec,cpu,{','.join(fields)},1.0").call


def convolution(problem=SHAPE, dtype="f32", attributes=""):
    operands = f"src:{dtype}:acdb wei:{dtype}:any dst:{dtype}:acdb"
    return onednn("convolution", problem, operands, "forward_training", attributes)


def replay(call):
    return replay_primitive(call, 0, GIGABYTE)


@pytest.fixture(autouse=True)
def no_benchdnn(monkeypatch, tmp_path):
    monkeypatch.setenv("DLPROF_BENCHDNN", str(tmp_path / "benchdnn"))


def train(layer, *shape, prepare=lambda x: x):
    result = layer(prepare(torch.randn(shape, requires_grad=True)))
    (result[0] if isinstance(result, tuple) else result).to_dense().sum().backward()


def opaque(layer, *shape):
    train(layer, *shape, prepare=torch.Tensor.to_mkldnn)


def channels_last(x):
    return x.contiguous(memory_format=torch.channels_last)


def fused(operator, *tail):
    x, weight = channels_last(torch.randn(2, 16, 9, 9)), torch.randn(16, 16, 1, 1)
    other = [] if operator is torch.ops.mkldnn._convolution_pointwise else [x.clone()]
    operator(x, *other, weight, None, [0, 0], [1, 1], [1, 1], 1, *tail)


nn, mkldnn = torch.nn, torch.ops.mkldnn
WORK = {
    "1d": lambda: train(nn.Conv1d(16, 32, 3, 2, 1), 2, 16, 40),
    "dilated": lambda: train(nn.Conv2d(16, 32, (3, 5), 1, 2, 2, bias=False), 2, 16, 12, 15),
    "depthwise": lambda: train(nn.Conv2d(32, 32, 3, 2, 1, groups=32), 2, 32, 12, 12),
    "grouped": lambda: train(nn.Conv2d(32, 64, 3, groups=2), 2, 32, 9, 9, prepare=channels_last),
    "3d": lambda: train(nn.Conv3d(16, 16, 3, 1, 1), 2, 16, 4, 5, 6),
    "transposed": lambda: train(nn.ConvTranspose2d(16, 32, 3, 2, 1, 1), 2, 16, 7, 7),
    "post-op": lambda: fused(mkldnn._convolution_pointwise, "gelu", [], "tanh"),
    "added": lambda: fused(mkldnn._convolution_pointwise.binary, "add", None, "relu", [], None),
    "summed": lambda: fused(mkldnn._convolution_pointwise_.binary, "add", None, None, [], None),
    "gemm": lambda: train(nn.Linear(48, 24), 20, 48),
    "gemv": lambda: train(lambda x: x @ torch.ones(48), 20, 48),
    "inner product": lambda: opaque(nn.Linear(48, 24), 20, 48),
    "gelu": lambda: train(functional.gelu, 20, 48),
    "max pool": lambda: opaque(nn.MaxPool2d(3, 2, ceil_mode=True), 2, 16, 10, 10),
    "mean pool": lambda: opaque(nn.AvgPool3d(2), 2, 16, 4, 6, 6),
    "batch norm": lambda: opaque(nn.BatchNorm2d(16), 2, 16, 6, 6),
    "softmax": lambda: torch.randn(4, 9, 5).to_mkldnn().softmax(1),
    "binary": lambda: torch.ones(4, 9).to_mkldnn() * torch.ones(4, 9).to_mkldnn(),
    "lstm": lambda: train(nn.LSTM(16, 32, bidirectional=True), 5, 2, 16),
}


@pytest.mark.parametrize("name", WORK)
def test_what_torch_ran_here_is_replayed_exactly(name):
    if name == "inner product" and torch.__version__ < "2.13":
        pytest.skip("an older oneDNN picks another layout for the replay, which says so")
    lines = reissue._lines_of(WORK[name])
    calls = {line.call for line in lines if line.call.kind != "reorder"}
    assert calls
    for call in calls:
        timing = replay(call)
        assert (timing.reason, timing.differs) == (None, None), call
        assert (timing.implementation, timing.timer) == (call.implementation, call.library)
        assert timing.ms > 0


@pytest.mark.parametrize("name", ["dilated", "depthwise", "3d"])
def test_the_reorders_of_a_convolution_are_replayed(name):
    for call in {line.call for line in reissue._lines_of(WORK[name])}:
        assert replay(call).reason is None, call


def test_only_the_logged_problem_is_timed_and_at_its_best(monkeypatch):
    call, other = convolution(), convolution(SHAPE.replace("mb2", "mb1"))
    lines = [Timed("exec", other, 0.1), *(Timed("exec", call, ms) for ms in range(20, 0, -1))]
    monkeypatch.setattr(reissue, "_lines_of", lambda _: lines)
    assert replay(call).ms == 3
    del lines[1:]
    assert replay(call).ms is None


@pytest.mark.parametrize(
    "call",
    [
        # Padded on one side only, which torch cannot ask for.
        convolution("mb2_ic16oc32_ih14oh7kh3sh2dh0ph0_iw14ow7kw3sw2dw0pw0"),
        convolution(dtype="u8"),
        convolution("mb2_ic16oc32"),
        convolution("g0" + SHAPE),
        convolution("nonsense"),
        onednn("softmax", "8x9", "src:f32:ab", "forward_training", "", "alg:softmax_log axis:1"),
        onednn("reorder", "2x3x4x5", "src:f32:abcd dst:f32:badc"),
        onednn("reorder", "2x3", "src:f32:abcd dst:f32:abcd"),
        onednn("shuffle", "2x16", "src:f32:ab"),
        LibraryCall("mkl", "gemm_batch", "SGEMM_BATCH"),
    ],
)
def test_a_problem_that_torch_cannot_issue_gets_a_reason_and_no_time(call):
    timing = replay(call)
    assert timing.ms is None
    assert timing.reason


def test_what_could_not_be_matched_is_named():
    timing = replay(convolution(attributes="attr-post-ops:eltwise_mish"))
    assert timing.differs == "post-ops none (logged eltwise_mish)"
    timing = replay(onednn("reorder", "2x32x7x7", "src:f32:abcd dst:f32:aBcd4b"))
    assert timing.differs.endswith("(logged aBcd4b)")


@pytest.mark.parametrize(
    "call",
    [
        convolution(SHAPE.replace("mb2", "mb99999999")),
        convolution(SHAPE.replace("ph1", "ph99999999")),
        onednn("reorder", "99999x99999x9", "src:f32:abc dst:f32:acb"),
        onednn("matmul", "99999x2:2x99999", "src:bf16:ab wei:bf16:ab dst:bf16:ab"),
        onednn("rnn", "l1t9mb9sic99999slc9dhc99999dic99999", "src_layer:f32:abc"),
        LibraryCall("mkl", "gemm", "SGEMM", "m99999n99999k2", auxiliary="trans:NN"),
    ],
)
def test_a_huge_shape_is_not_allocated(call, monkeypatch):
    monkeypatch.setattr(reissue, "_closest", None)
    assert "memory" in replay(call).reason


def test_logs_of_every_age_describe_one_problem():
    assert [layouts.as_tag(tag) for tag in ("nChw8c", "OIhw16i16o", "Goihw8g", "nhwc", "x")] == [
        *("aBcd8b", "ABcd16b16a", "Abcde8a", "acdb", "a")
    ]
    to_last = onednn("reorder", "2x3x4x5", "src:f32:abcd dst:f32:acdb")
    swapped = onednn("reorder", "2x20x3", "src:f32:acb dst:f32:abc")
    back = onednn("reorder", "2x3x4x5", "src:f32:acdb dst:f32:abcd")
    assert problems.identity(to_last) == problems.identity(swapped) != problems.identity(back)
    assert replay(to_last).ms > 0


def install_benchdnn(folder, behaviour):
    script = folder / "benchdnn"
    note = f"json.dump(sys.argv[1:], open({str(folder / 'argv')!r}, 'w'))"
    script.write_text(f"#!{sys.executable} -IS\nimport json, sys\n{note}\n{behaviour}\n")
    script.chmod(0o755)


def test_benchdnn_is_used_when_it_is_on_the_path(tmp_path, monkeypatch):
    template = "next(a for a in sys.argv if 'template' in a).partition('=')[2]"
    filled = "t.replace('%-time%', '1.5e-2').replace('%impl%', 'brg:avx')"
    install_benchdnn(tmp_path, f"t = {template}; print('Output template:', t); print({filled})")
    monkeypatch.delenv("DLPROF_BENCHDNN")
    monkeypatch.setenv("PATH", str(tmp_path))
    timing = replay_primitive(convolution(), 0.25, GIGABYTE)
    assert (timing.ms, timing.implementation, timing.timer) == (0.015, "brg:avx", "benchdnn")
    arguments = json.loads((tmp_path / "argv").read_text())
    assert arguments[:3] == ["--conv", "--mode=P", "--max-ms-per-prb=250"]
    assert "--stag=acdb" in arguments
    assert arguments[-1] == SHAPE


@pytest.mark.parametrize("behaviour", ["sys.exit(1)", "print('replayed,0,')", "print('usage')"])
def test_torch_stands_in_when_benchdnn_fails(tmp_path, behaviour):
    install_benchdnn(tmp_path, behaviour)
    timing = replay(convolution())
    assert (tmp_path / "argv").exists()
    assert (timing.timer, timing.reason) == ("onednn", None)


def test_a_log_cannot_give_benchdnn_an_option(tmp_path):
    install_benchdnn(tmp_path, "")
    replay(convolution(f"--batch={SHAPE}"))
    assert not (tmp_path / "argv").exists()


@pytest.mark.slow
def test_nearly_all_of_a_real_log_is_replayed(corpus):
    table = dl.load(corpus / "verbose" / "v3.7-pytorch-yolo-avx2.log").primitives
    assert call_of(table.iloc[0]) == call_of(next(table.itertuples()))
    replayed = [replay(call_of(row)).ms is not None for row in table.itertuples()]
    assert table["total_ms"][replayed].sum() >= 0.95 * table["total_ms"].sum()
