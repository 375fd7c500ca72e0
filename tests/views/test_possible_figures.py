"""No figure is shown that cannot be, whatever was measured."""

import json
import math
import random
import re
from dataclasses import replace

import pytest
import torch

import dlprof_jupyter as dl
from dlprof_jupyter.projection.best_case import _ranked
from dlprof_jupyter.projection.results import ProjectionData
from dlprof_jupyter.views import catalogue, headlines, projection
from dlprof_jupyter.views.blocks import ViewOptions

from support.files import event
from support.findings import op, planted, primitive

PERCENTAGE = re.compile(r"(?<![\d.,])([-−]?\d[\d,.]*)%")


def shown(profile):
    """Everything but the charts' drawing instructions and what recording cost."""
    texts = [repr(profile)]
    for view, _ in catalogue.views_of(profile):
        if view not in ("timeline", "ranks"):
            texts.append(str(catalogue.encoded(catalogue.build(profile, view, ViewOptions()))))
    return re.sub(r"slowed [\w ]+ by [\w ]*?\d+%", "", " ".join(" ".join(texts).split()))


def assert_possible(text):
    for found in PERCENTAGE.finditer(text):
        value = float(found[1].replace(",", "").replace("−", "-"))
        assert 0 <= value <= 100, text[max(0, found.start() - 80) : found.end() + 40]
    for busy, cores in re.findall(r"(\d+\.\d) of (\d+)\b(?! ?[mµ]?s|\.)", text):
        assert float(busy) <= int(cores)
    assert not re.search(r"\b(nan|inf)(%| ms| of)", text)


@pytest.mark.parametrize("seed", range(12))
def test_generated_profiles(seed):
    chance = random.Random(seed)

    def ms():
        return 10 ** chance.uniform(0, 4)

    stats = {name: ms() for name in ("onednn_ms", "mkl_ms", "device_busy_ms")}
    profile = planted(
        ops=[op(f"aten::op{n}", ms(), flops=1e9) for n in range(4)],
        primitives=[primitive("convolution", ms())],
        stats={**stats, "cpu_ms": 10 * ms(), "slowdown": ms() / 100, "step_p50_ms": 100},
    )
    assert_possible(shown(profile))


@pytest.mark.parametrize("seed", range(12))
def test_generated_traces_of_several_ranks(tmp_path, seed):
    chance = random.Random(seed)
    names = ["aten::mm", "aten::mse_loss", "MmBackward0", "gloo:all_reduce", "ProfilerStep#1"]
    names += ["Optimizer.step#SGD.step", "Optimizer.zero_grad#SGD.zero_grad", "aten::add_"]
    for rank in range(chance.randint(1, 3)):
        events = [
            event(name, chance.randrange(3000), chance.randrange(1, 2000), tid=chance.randint(1, 2))
            for name in chance.choices(names, k=25)
        ]
        document = {"distributedInfo": {"rank": rank}, "traceEvents": events}
        (tmp_path / f"{rank}.json").write_text(json.dumps(document))
    profile = dl.load(tmp_path)
    assert (profile.phases["total_ms"] >= 0).all()
    assert profile.phases["total_ms"].sum() == pytest.approx(profile.wall_ms)
    ends = profile.events["start_ms"] + profile.events["total_ms"]
    assert (profile.events["start_ms"].min(), ends.max()) == pytest.approx((0, profile.wall_ms))
    assert_possible(shown(profile))


@pytest.mark.slow
def test_real_files(corpus, subtests):
    paths = [*corpus.glob("verbose/*.log"), *corpus.glob("traces/*.gz")]
    for path in sorted(path for path in paths if path.stat().st_size < 500_000):
        with subtests.test(path.name):
            assert_possible(shown(dl.load(path)))


@pytest.mark.slow
def test_short_runs_beside_spinning_threads():
    square = torch.ones(200, 200)
    for _ in range(10):
        square @ square
        with dl.record() as r:
            square @ square
        assert_possible(" ".join(map(str, headlines.key_figures(r.profile))))


def test_more_cores_than_there_are():
    profile = replace(planted(machine={"usable_cores": 2}, stats={"cpu_ms": 6.7}), wall_ms=1)
    assert "too short" in repr(profile) and "6.7 of" not in repr(profile)


@pytest.mark.parametrize(
    ("slowdown", "calls", "words"),
    [(17.62, 10, "unknown"), (3, 10, "unknown"), (0.2, 10, "unknown"), (3, 10**5, "by 200%")],
)
def test_a_slowdown_needs_the_calls_to_account_for_it(slowdown, calls, words):
    profile = planted(
        ops=[op("aten::mm", 900, recorded_calls=calls)],
        stats={"slowdown": slowdown, "slowdown_measured": True, "step_p50_ms": 100},
    )
    profile.steps.loc[:3, "recorded"] = True
    assert words in headlines.recording_note(profile)


def replayed(*pairs, as_it_ran=True):
    """From pairs of a measured time and its replay's, if there was one."""
    rows = [
        {
            "name": f"op{n}",
            "shapes": "[]",
            "phase": "forward",
            "dtype": "float32",
            "calls": 1,
            "flops": math.nan,
            "bytes": math.nan,
            "note": None,
            "measured_ms": measured,
            "projected_ms": replay or measured,
            "gain_ms": measured - (replay or measured),
            "covered_ms": measured if replay else 0,
        }
        for n, (measured, replay) in enumerate(pairs)
    ]
    return ProjectionData(threads=1, table=_ranked("operators", rows, None, as_it_ran))


@pytest.mark.parametrize(
    ("pairs", "efficiency", "words"),
    [
        ([(100, 354)], math.nan, "slower than the run"),
        ([(995, None), (5, 4)], math.nan, "too little was replayed"),
        ([(90, 45), (10, 35)], 0.55, "55%"),
        ([(50, 25), (50, 52)], 0.75, "75%"),
    ],
)
def test_efficiency(pairs, efficiency, words):
    result = replayed(*pairs)
    assert result.efficiency == pytest.approx(efficiency, nan_ok=True)
    assert words in str(list(projection.summary(result)))


@pytest.mark.parametrize("seed", range(20))
def test_generated_projections(seed):
    chance = random.Random(seed)
    pairs = [
        (ms := 10 ** chance.uniform(-2, 3), chance.choice([None, ms * chance.lognormvariate(0, 1)]))
        for _ in range(chance.randint(1, 6))
    ]
    result = replayed(*pairs, as_it_ran=seed % 2 == 0)
    assert_possible(str(list(projection.summary(result))))
    assert not (result.table["efficiency"] > 1).any()
    assert math.isnan(result.efficiency) or result.coverage > 0.5
    assert seed % 2 or result.projected_ms <= result.measured_ms
