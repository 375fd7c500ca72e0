"""Charts and tables that stand for more than they can draw."""

import time

import numpy as np
import pandas as pd
import pytest

import dlprof_jupyter as dl
from dlprof_jupyter.views.balance import balance_blocks
from dlprof_jupyter.views.blocks import Dropdown, Table, ViewOptions
from dlprof_jupyter.views.catalogue import build
from dlprof_jupyter.views.merging import merged

from support.files import LOG
from support.models import Trainer


def test_merging_keeps_each_lanes_time_and_where_it_lies():
    lengths = np.random.default_rng(0).random(40_000) * np.repeat([0.9, 0.01], 20_000)
    lengths[7] = 500
    starts = np.concatenate([np.cumsum(lengths[:20_000] + 0.1), np.arange(20_000) / 2])
    lanes = np.repeat(["long", "short"], 20_000)
    spans = pd.DataFrame({"lane": lanes, "name": "k", "start_ms": starts, "total_ms": lengths})
    fewer = merged(spans, ["lane"], 1000)
    assert 200 < len(fewer) <= 1000 and fewer["name"][fewer["total_ms"] == 500].tolist() == ["k"]
    for until in (3000, 6000, np.inf):
        sums = [one[one.start_ms < until].groupby("lane").total_ms.sum() for one in (spans, fewer)]
        assert sums[1].tolist() == pytest.approx(sums[0].tolist(), rel=0.02)


def test_the_timeline_shows_what_comes_after_the_last_step():
    trainer = Trainer()
    with dl.record(full=True) as recording:
        started = time.perf_counter()
        trainer.train(3)
        time.sleep(3 * (time.perf_counter() - started))
    choice, chart = build(recording.profile, "timeline", ViewOptions())
    assert dict(choice.options)[choice.selected].startswith("Whole run")
    assert "After the steps" in str(chart.plot.as_item())
    assert build(recording.profile, "timeline", ViewOptions(choice=1))[1].title == "Step 1"


def test_each_rank_and_all_of_them(tmp_path):
    for rank in range(2):
        (tmp_path / f"rank{rank}.log").write_text(LOG * (rank + 1))
    profile = dl.load(tmp_path)

    def shown(choice):
        blocks = build(profile, "primitives", ViewOptions(choice=choice))
        assert isinstance(blocks[0], Dropdown)
        calls, totals = (one for one in blocks if isinstance(one, Table))
        return sum(row.cells[1][0] for row in calls.rows), [row.cells[1][0] for row in totals.rows]

    one, totals = shown(0)
    assert totals == pytest.approx([one, 2 * one])
    assert [shown(choice)[0] for choice in (None, -1)] == pytest.approx([2 * one, 3 * one])


def test_a_straggler_that_is_not_the_slowest_is_explained():
    times = {"step_ms": 10, "compute_ms": 5, "exposed_ms": [4, 1], "hidden_ms": 0, "other_ms": 1}
    balance = pd.DataFrame({"rank": [0, 1], "steps": 3, **times})
    assert "Rank 0 is called the slowest" in balance_blocks(balance, 0)[0].text
    assert "slowest" not in balance_blocks(balance, 1)[0].text
