import pytest

from dlprof_jupyter.formats.benchdnn import benchdnn_case
from dlprof_jupyter.formats.verbose_lines import parse

from support.files import CONV, REORDER, line

PLAIN = "src:f32::blocked:ab::f0 wei:f32::blocked:ba::f0 dst:f32::blocked:ab::f0"
BIAS = " bia:bf16::blocked:a::f0"
ELTWISE = "cpu,eltwise,jit,forward_training,data:f32::blocked:ab::f0,,alg:eltwise_{} alpha:0,2x3"


def options(body):
    case = benchdnn_case(parse(line(body, 1)).call)
    return case and dict(word[2:].partition("=")[::2] for word in case[1].split()[:-1])


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (CONV, {"dir": "FWD_B", "bia-dt": None}),
        (CONV.replace("training", "inference"), {"dir": "FWD_I", "bia-dt": "f32"}),
        (
            f"cpu,inner_product,jit,backward_weights,{PLAIN}{BIAS},,,mb2ic3oc4",
            {"dir": "BWD_W", "bia-dt": "bf16"},
        ),
        (CONV.replace("8b8a::f0", "8b8a::f1:s8m1"), {"wtag": "any"}),
        (ELTWISE.format("relu_use_dst_for_bwd"), {"alg": "relu_dst"}),
        (ELTWISE.format("log"), {"alg": "log"}),
        (ELTWISE.format("gelu"), {"alg": "gelu_tanh"}),
        (
            f"cpu,matmul,jit,undef,{PLAIN.replace('ba::', 'ba:1x96:')},,,2x3:3x4",
            {"strides": ":1x96:", "stag": "ab", "wtag": None, "dtag": "ab"},
        ),
        (
            REORDER.replace("abcd::", "abcd:9000x1024x32x1:"),
            {"strides": "9000x1024x32x1:", "stag": None, "dtag": "aBcd8b"},
        ),
        (
            f"gpu:0,matmul,jit,undef,{PLAIN},attr-fpmath:bf16:true,,2x3:3x4",
            {"engine": "gpu:0", "attr-fpmath": "bf16:true", "strides": None},
        ),
        (
            "cpu,rnn,ref,backward,src_layer:bf16::blocked:abc::f0 bias:f32::blocked:abcd::f0,,"
            "alg:vanilla_lstm flags:O,l1t2mb1sic4slc4dhc4dic4",
            {"cfg": "bf16f32", "flags": "O", "prop": "BWD_DW"},
        ),
    ],
)
def test_options_as_benchdnn_parses_them(body, expected):
    found = options(body)
    assert {name: found.get(name) for name in expected} == expected


def test_an_algorithm_that_benchdnn_no_longer_has_gives_no_case():
    assert options(ELTWISE.format("bounded_relu")) is None
