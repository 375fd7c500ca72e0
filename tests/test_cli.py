import json
import subprocess
import sys

import pytest

import dlprof_jupyter as dl
from dlprof_jupyter.cli import main

from support.files import CONV, LOG, line, trace

SCRIPT = """
import os, sys, torch, helper
os.chdir("/")
print(__name__, sys.argv[1:], helper.VALUE)
torch.ones(4).exp()
"""


@pytest.mark.parametrize(
    ("ending", "status", "message"),
    [("", 0, ""), ("sys.exit(7)", 7, ""), ("1 / 0", 1, 'train.py", line 6')],
)
@pytest.mark.slow
def test_run_keeps_the_scripts_behaviour(tmp_path, ending, status, message):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/helper.py").write_text("VALUE = 3")
    (tmp_path / "code/train.py").write_text(SCRIPT + ending)
    arguments = ["run", "--save", "out", "code/train.py", "--save", "-q"]
    done = subprocess.run(
        [sys.executable, "-m", "dlprof_jupyter", *arguments],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stdout) == (status, "__main__ ['--save', '-q'] 3\n")
    assert message in done.stderr
    assert "aten::exp" in done.stderr and "runpy" not in done.stderr
    assert "aten::exp" in set(dl.load(tmp_path / "out").ops["name"])


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.log").write_text(LOG)
    (tmp_path / "b.log").write_text(LOG + line(CONV, 1.65))
    (tmp_path / "t.json").write_text(trace())
    return tmp_path


def test_report(files, capsys):
    assert main(["report", "a.log"]) == 0
    assert capsys.readouterr().out.startswith("oneDNN convolution forward takes")
    assert main(["report", "a.log", "--json"]) == 0
    document = json.loads(capsys.readouterr().out)
    assert document["wall_ms"] is None
    assert sum(row["calls"] for row in document["primitives"]) == 9
    assert main(["report", "t.json", "--html", "out.html"]) == 0
    assert "sgemm" in (files / "out.html").read_text()


@pytest.mark.parametrize(("limit", "status"), [("19", 1), ("21%", 0)])
def test_diff_fails_above_the_limit(files, capsys, limit, status):
    assert main(["diff", "a.log", "b.log", "--fail-above", limit]) == status
    assert "+20.0%" in capsys.readouterr().out
    assert main(["diff", "b.log", "a.log", "--fail-above", "0"]) == 0


@pytest.mark.parametrize(
    "arguments",
    [
        ["report", "missing"],
        ["diff", "a.log", "missing"],
        ["run", "missing"],
        ["run", "--save", "missing/out", "a.log"],
        ["report", "a.log", "--html", "a.log"],
    ],
)
def test_errors_are_one_line_and_status_2(files, capsys, arguments):
    assert main(arguments) == 2
    assert capsys.readouterr().err.count("\n") == 1
    assert (files / "a.log").read_text() == LOG
