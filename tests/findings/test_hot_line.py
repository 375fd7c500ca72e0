"""The finding for a slow line of Python, on planted lines."""

import pytest

from dlprof_jupyter.profiles.facts import Loader, Setup

from support.findings import finding, line, op, planted


def hot(*lines, ops=None, phases=None):
    phases = phases or {"other": 600, "forward": 400}
    return finding(planted(ops, phases=phases, lines=list(lines)), "hot_line")


@pytest.mark.parametrize(
    ("code", "call", "inside", "advice"),
    [
        ("frame.apply(f)", "pandas.DataFrame.apply", None, "whole columns"),
        ("pipe(texts)", "transformers.Pipeline.run", "transformers.Tokenizer.pad", "whole batches"),
        ("trainer.train()", "transformers.Trainer.train", "torch.save", "Save less often"),
        ("log.info(loss)", "logging.Logger.info", None, "less often"),
        ("total = sum(map(len, rows))", None, None, "once before the loop"),
    ],
)
def test_the_advice_fits_the_call(code, call, inside, advice):
    found = hot(line(code, 600, call=call, inside=inside))
    assert found.title.endswith("In [2]:3") and code in found.evidence and advice in found.evidence
    assert all(text.startswith("#") for text in found.code.splitlines())


def test_torchs_own_work_is_not_a_hot_line():
    assert not hot(line("model(x)", 600, phase="forward", call="torch.Linear.forward"))
    assert not hot(line("y = x.mm(w)", 600), ops=[op("aten::mm", 550, phase="other")])
    assert not hot(line("y = x.pow(2).sum()", 600), phases={"loss": 550, "other": 50})
    assert not hot(line("model(x)", 600, call="sympy.simplify", inside="torch.compile"))
    assert not hot(line("import scipy", 600, call="import", inside="import"))
    assert not hot(line("Image.open(path)", 600, phase="data", call="PIL.open"))


def test_time_spread_over_a_function_goes_to_the_line_that_calls_it():
    outer = {"outer_line": 9, "outer_code": "frame.apply(clean)"}
    found = hot(*(line(f"step_{n}()", 150, number=n, **outer) for n in range(1, 5)))
    assert found.title.endswith(":9") and found.saving_ms == 300


def test_a_line_that_runs_a_job_is_judged_by_each_thing_that_it_does():
    job = {"code": "trainer.train()", "call": "transformers.Trainer.train"}
    found = hot(
        line(ms=400, phase="forward", inside="torch.Linear.forward", **job),
        line(ms=350, inside="torch.save", **job),
        line(ms=250, inside="accelerate.Accelerator.free_memory", **job),
    )
    assert "takes 350 ms" in found.evidence and "Save less often" in found.evidence


def test_the_wait_for_workers_is_split_and_names_transforms():
    setup = Setup(
        loaders=[Loader(dataset="Images", workers=2)],
        worker_samples={"transforms": 80, "decoding": 20},
        worker_transforms={"Blur": 60},
        worker_hotspot="Blur.__call__ (data.py, line 4)",
    )
    profile = planted(phases={"data": 600, "forward": 400}, stats={"setup": setup})
    evidence = finding(profile, "data_wait").evidence
    assert "transforms 80%" in evidence and "Blur 60%" in evidence and "data.py" in evidence
