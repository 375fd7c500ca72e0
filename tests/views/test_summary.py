"""How the summary and the Code view read, on planted profiles."""

import pytest

from dlprof_jupyter.profiles.facts import Usage
from dlprof_jupyter.views.blocks import Table, ViewOptions
from dlprof_jupyter.views.catalogue import build, views_of
from dlprof_jupyter.views.code import heat

from support.findings import finding, line, op, planted

HOSTILE = "print('</script><img src=x onerror=alert(1)>\x1b[2J')"


def module(path, ms, type="Linear", parent="net"):
    times = {"forward_ms": ms, "self_forward_ms": ms, "backward_ms": 0, "self_backward_ms": 0}
    return {"path": path, "type": type, "parent": parent, "calls": 1, "recorded_calls": 1, **times}


def tables(profile, view):
    blocks = build(profile, view, ViewOptions())
    return {block.title: block for block in blocks if isinstance(block, Table)}


def test_repeated_layers_are_one_row_that_opens():
    layers = [module(f"net.layers.{n}.mlp.0", 10) for n in range(30)]
    profile = planted(modules=[*layers, module("net.layers.0.mlp.1", 5, "ReLU")])
    text, html = repr(profile), profile._repr_html_()
    assert "net.layers.*.mlp.0 (30 × Linear)   300 ms" in text and "layers.29" not in text
    assert "net.layers.0.mlp.1 (ReLU)" in text
    assert html.count("<details>") == 1 and "layers.29.mlp.0: 10.0 ms" in html
    assert len(tables(profile, "modules")["Costliest layers"].rows[0].children) == 30


def test_long_paths_keep_both_ends_and_stay_apart():
    middle = ".encoder" * 12
    paths = [f"Net{middle}.query", f"Net{middle}.key", f"Net.a{middle}.v", f"Net.b{middle}.v"]
    text = repr(planted(modules=[module(path, 10) for path in paths]))
    names = [row.split(" (Linear)")[0] for row in text.splitlines() if "(Linear)" in row]
    assert len(set(names)) == 4 and names[0].startswith("Net … ") and names[0].endswith(".query")


def test_each_model_has_its_share_if_there_are_several():
    teacher, loss = module("teacher", 600, parent=None), module("loss", 90, "MSELoss", None)
    assert "\nModel " not in repr(planted(modules=[teacher, loss]))
    text = repr(planted(modules=[teacher, loss, module("student", 300, parent=None)]))
    assert "teacher  600 ms    60%\nstudent  300 ms    30%" in text


def test_crowded_cores_come_right_after_the_verdict():
    profile = planted(stats={"usage": Usage(queued_ms=600)})
    assert repr(profile).split("\n\n")[1].startswith("Warning: The cores were crowded")
    assert "crowded" in build(profile, "overview", ViewOptions())[1].text


def test_long_operators_are_not_discounted_for_an_unknown_cost_of_recording():
    def saving(calls):
        ops = [op("aten::mm", 900, calls=calls, flops=1e8 * calls)]
        machine = {"cpu": "AMD EPYC", "isa": "AVX512", "cpu_flags": "avx512_bf16"}
        return finding(planted(ops, machine, stats={"waited_ms": 1200}), "bf16_unused").saving_ms

    assert (saving(10), saving(10_000)) == pytest.approx((900 * 0.6 * 0.9, 900 * 0.6 / 2))


def test_one_line_that_runs_a_job_is_split_by_phase():
    job = {"code": "trainer.train()", "call": "transformers.Trainer.train"}
    rows = [line(ms=700, phase="forward", **job), line(ms=280, inside="torch.save", **job)]
    profile = planted(lines=[*rows, line("by_chance()", 20, number=4)])
    assert "In [2]:3  trainer.train()  280 ms    28%  other    torch.save" in repr(profile)
    assert "by_chance" not in repr(profile)
    first = tables(profile, "code")["Your lines"].rows[0]
    assert first.cells[1][0] == 980
    assert first.children[1].cells[0][1] == "transformers.Trainer.train → torch.save"
    assert "code" not in dict(views_of(planted()))


def test_the_gutter_counts_a_sample_once_on_each_line_of_the_cell():
    called = line("x = slow()", 500, number=2, outer_line=5, outer_code="work()")
    elsewhere = {**called, "file": "model.py", "total_ms": 200}
    profile = planted(lines=[called, elsewhere, line("rest()", 300, number=6)])
    marks = [(mark["line"], mark["label"]) for mark in heat(profile, "In [2]")]
    assert marks == [(2, "50%"), (5, "70%"), (6, "30%")]


def test_source_stays_text(tmp_path):
    profile = planted(
        phases={"other": 1000}, lines=[line(HOSTILE, 900), {"total_ms": 100, "samples": 5}]
    )
    profile.export(tmp_path / "report.html")
    assert "&lt;img" in profile._repr_html_() and "\x1b" not in repr(profile)
    assert "<img src=x" not in profile._repr_html_() + (tmp_path / "report.html").read_text()
