import math
import time

import numpy as np
import pandas as pd
import pytest
import torch

import dlprof_jupyter as dl
from dlprof_jupyter.jobs.returned import difference_of, returned
from dlprof_jupyter.views.blocks import ViewOptions
from dlprof_jupyter.views.catalogue import encoded
from dlprof_jupyter.views.report_tabs import build_report


@pytest.mark.parametrize(
    ("first", "other", "difference"),
    [
        (torch.tensor([1.0, 2]), np.array([1, 2.5]), 0.5),
        ([{"label": "a", "score": 0.5}], [{"score": 0.75, "label": "a"}], 0.25),
        ([{"label": "a", "score": 0.5}], [{"label": "b", "score": 0.5}], math.inf),
        (
            pd.DataFrame({"x": [1, 2], "y": ["a", "b"]}),
            pd.DataFrame({"x": [1, 5], "y": ["a", "b"]}),
            3,
        ),
        (torch.ones(2, 3), torch.ones(3, 2), math.inf),
        (torch.tensor([math.nan, 1]), torch.tensor([math.nan, 1]), 0),
        (torch.tensor([1.0]), torch.tensor([math.nan]), math.inf),
        (1, "1", math.inf),
        (None, 1, math.inf),
        (None, None, math.nan),
    ],
)
def test_the_difference_between_results(first, other, difference):
    found, _ = difference_of(returned(first), returned(other))
    assert found == pytest.approx(difference, nan_ok=True)


@pytest.mark.slow
def test_variants_are_timed_on_copies():
    waiting = [0.1]

    def taking(seconds, value):
        return lambda: time.sleep(seconds) or value

    def spent():
        while waiting:
            time.sleep(waiting.pop())
        return 1.0

    functions = {
        "now": taking(0.1, 1.0),
        "<b>faster": taking(0.02, 0.995),
        "sloppy": taking(0.001, 0.5),
        "spent": spent,
        "broken": lambda: 1 / 0,
    }
    result = dl.race(functions, budget=20, quality=lambda value: value)
    table = result.table.set_index("name")
    assert result.best == "<b>faster" and waiting == [0.1]
    assert list(table.index) == list(functions) and table["speedup"]["now"] == 1
    assert list(table["difference"][:4]) == pytest.approx([0, 0.005, 0.5, 0])
    assert table["ms"]["spent"] > 50 and "cannot win" in table["detail"]["sloppy"]
    assert "ZeroDivisionError" in table["detail"]["broken"] and math.isnan(table["ms"]["broken"])
    assert "<b>" not in result._repr_html_()
    assert {"chart", "table"} <= {
        one["type"] for one in encoded(build_report("race", ViewOptions()))
    }


@pytest.mark.parametrize("functions", [[int, int], {"one": int}, {"a": int, "b": 3}])
def test_bad_functions(functions):
    with pytest.raises(dl.DlprofError, match="function"):
        dl.race(functions)
