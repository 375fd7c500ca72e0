"""GPU traces whose right answers can be worked out by hand. Times are microseconds."""

import json

from support.files import event

GAP, BEFORE, LAUNCH, AFTER = 10, 4, 5, 3
HOST_US = GAP + BEFORE + LAUNCH + AFTER
NODE = "autograd::engine::evaluate_function: "
ACCUMULATE = "torch::autograd::AccumulateGrad"


def product(us, rows=64):
    return {"name": "aten::mm", "us": us, "shapes": [[rows, 256], [256, 256]]}


def pointwise(name, us):
    return {"name": name, "us": us, "shapes": [[64, 256]]}


def all_reduce(us, elements=1 << 20):
    sizes = {"In msg nelems": elements, "dtype": "Float"}
    kernel = "ncclDevKernel_AllReduce_Sum_f32"
    return {"name": "c10d::allreduce_", "us": us, "kernel": kernel, "stream": 20, "sizes": sizes}


def gradient(*shape):
    return {"name": ACCUMULATE, "us": 1, "shapes": [list(shape)], "node": True}


def write(path, operators, steps=3, rank=None, gaps=None):
    """Each operator launches one kernel, and each step ends by waiting for the device."""
    events, now, free = [], 0, {}
    for step in range(steps):
        began, gap = now, (gaps or {}).get(step, GAP)
        for one in operators:
            now += gap
            length, number = BEFORE + LAUNCH + AFTER, len(events) + 1
            shapes = one.get("shapes", [])
            inputs = {"Input Dims": shapes, "Input type": ["float"] * len(shapes)}
            if one.get("node"):
                events.append(event(NODE + one["name"], now - 1, length + 1))
            stream = one.get("stream", 7)
            start = max(now + BEFORE + LAUNCH, *(free.get(lane, 0) + 1 for lane in (7, stream)))
            free[stream] = start + one["us"]
            name, sizes = one.get("kernel", "kernel"), one.get("sizes", {})
            events += [
                event(one["name"], now, length, **inputs),
                event("cudaLaunchKernel", now + BEFORE, LAUNCH, "cuda_runtime", correlation=number),
                event(name, start, one["us"], "kernel", stream, 0, correlation=number, **sizes),
            ]
            now += length
        wait = max(1, max(free.values()) - now)
        events.append(event("cudaDeviceSynchronize", now, wait, "cuda_runtime", correlation=-now))
        now += wait
        events.append(event(f"ProfilerStep#{step}", began, now - began, "user_annotation"))
    job = {} if rank is None else {"distributedInfo": {"rank": rank, "world_size": 2}}
    path.write_text(json.dumps({**job, "traceEvents": events}))
    return path
