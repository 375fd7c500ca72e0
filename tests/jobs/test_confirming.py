"""What is tried on the job after its winners have failed there."""

from dlprof_jupyter.jobs.confirming import attempts
from dlprof_jupyter.optimization.outcomes import SearchResult


def found(*names, unrounded=None):
    plan = dict.fromkeys(names, True)
    return SearchResult(plan, plan, None, [], "", unrounded=unrounded)


def tried(result):
    return [list(plans[0].plan) for plans in attempts({0: result})]


def test_the_engine_that_lower_precision_displaced_comes_back():
    result = found("allocator", "onnxruntime_int8", unrounded=found("allocator", "openvino"))
    assert tried(result) == [
        ["allocator", "onnxruntime_int8"],
        ["allocator", "openvino"],
        ["allocator"],
    ]


def test_nothing_is_tried_twice_and_no_plan_is_empty():
    assert tried(found("prepack", "int8", unrounded=found("prepack"))) == [
        ["prepack", "int8"],
        ["prepack"],
    ]
    assert tried(found("int8", unrounded=found())) == [["int8"]]
