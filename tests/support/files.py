"""Logs and traces written for the tests."""

import json

CONV = (
    "cpu,convolution,jit:avx2,forward_training,src:f32:a:blocked:aBcd8b::f0 "
    "wei:f32:a:blocked:ABcd8b8a::f0 bia:f32:a:blocked:a::f0 dst:f32:a:blocked:aBcd8b::f0,"
    "attr-scratchpad:user attr-post-ops:eltwise_relu,alg:convolution_direct,"
    "mb4_ic8oc16_ih32oh30kh3sh1dh0ph0_iw32ow30kw3sw1dw0pw0"
)
REORDER = (
    "cpu,reorder,jit:blk,undef,src:f32::blocked:abcd::f0 dst:bf16::blocked:aBcd8b::f0,,,4x8x32x32"
)
GEMM = (
    "MKL_VERBOSE SGEMM(T,N,32,64,128,0x7f10,0x7f20,32,0x7f30,128,0x7f40,0x7f50,32) 250.00us "
    "CNR:OFF Dyn:1 FastMM:1 TID:0  NThr:2"
)
HEADER = [
    "onednn_verbose,v1,info,oneDNN v3.12.0 (commit 0123abc)",
    "onednn_verbose,v1,info,cpu,runtime:OpenMP,nthr:2",
    "onednn_verbose,v1,info,cpu,isa:Intel AVX2",
]


def line(body, ms, operation="exec", stamp=None):
    when = "" if stamp is None else f"{stamp:.6f},"
    return f"onednn_verbose,v1,{when}primitive,{operation},{body},{ms}"


LOG_LINES = [
    *HEADER,
    line(CONV, 3, "create:cache_miss"),
    *(line(REORDER, 0.5), line(CONV, 2), GEMM) * 3,
    line(CONV, 0.25, "create:cache_hit"),
]
LOG = "\n".join(LOG_LINES) + "\n"


def event(name, start, length, cat="cpu_op", tid=1, pid=1, **args):
    place = {"ph": "X", "cat": cat, "pid": pid, "tid": tid}
    return {**place, "name": name, "ts": 1_700_000_000_000_000 + start, "dur": length, "args": args}


def trace(rank=None, kernel_us=300, name="aten::addmm"):
    """One 1,000 us step: 200 forward, 100 loss, 400 backward (on its own thread), 100 optimizer."""
    sizes = {"Input Dims": [[8], [4, 16], [16, 8], [], []], "Input type": ["float"] * 3}
    node = "autograd::engine::evaluate_function: AddmmBackward0"
    events = [
        event("ProfilerStep#7", 0, 1000, "user_annotation"),
        event("ProfilerStep#7", 10, 900, "gpu_user_annotation", tid=7, pid=0),
        event("nn.Module: Linear_0", 50, 200, "python_function"),
        event("aten::linear", 60, 180, **{"Sequence number": 5}),
        event(name, 80, 100, **sizes, **{"Sequence number": 5}),
        event("cudaLaunchKernel", 100, 10, "cuda_runtime", correlation=42),
        event("sgemm", 120, kernel_us, "kernel", tid=7, pid=0, correlation=42),
        event("Memcpy HtoD", 20, 30, "gpu_memcpy", tid=7, pid=0, correlation=41),
        event("aten::mse_loss", 300, 100, **{"Sequence number": 6}),
        event(node, 450, 400, tid=2, **{"Sequence number": 5}),
        event("aten::mm", 460, 300, tid=2),
        event("Optimizer.step#SGD.step", 880, 100, "user_annotation"),
    ]
    job = {} if rank is None else {"distributedInfo": {"rank": rank, "world_size": 2}}
    return json.dumps({"schemaVersion": 1, **job, "traceEvents": events})
