import subprocess
import sys

import pytest


@pytest.mark.slow
def test_the_cell_behaves_like_any_cell(kernel):
    kernel.run("runs = 0")
    result = kernel.run(
        "%%dlprof -o p\nruns += 1\nprint('hi')\ny = model(x)\nx[0, 0] @ x[0, 0]\n6 * 7"
    )
    assert (result.printed, result.value, result.error) == ("hi\n", "42", None)
    (summary,) = result.displays
    assert set(summary) == {"text/plain", "text/html"}
    assert "oneDNN convolution forward" in summary["text/plain"]
    check = "runs, y.dim(), p.name, sorted(set(p.primitives.library)), all(p.primitives.op.notna())"
    assert kernel.run(check).value == "(1, 4, 'p', ['mkl', 'onednn'], True)"


@pytest.mark.parametrize(
    "code", ["%%dlprof -q\n6 * 7;", "%%dlprof -q\n6 * 7;  # hush", "%dlprof -q 7;"]
)
@pytest.mark.slow
def test_a_semicolon_hides_the_value(kernel, code):
    result = kernel.run(code)
    assert (result.value, result.displays, result.error) == (None, [], None)


def test_the_line_magic(kernel):
    assert kernel.run("%dlprof -q -o p --name 'my run' -x.sum().item()").value == "-384.0"
    assert kernel.run("p.name").value == "'my run'"
    assert kernel.run("%dlprof -q f'{1 + 1} $x'").value == "'2 $x'"
    local = "def f(k):\n    v = %dlprof -q k + 1\n    return v\nf(1)"
    assert kernel.run(local).value == "2"


def test_magics_shell_commands_and_progress_bars(kernel):
    body = """%%dlprof -q
import os, subprocess, time, tqdm
%time model(x)
!echo from-bang
subprocess.run(["echo", "from-child"])
for _ in tqdm.trange(3): model(x)
time.sleep(0.5)"""
    printed = kernel.run(body).printed
    for expected in ("Wall time", "from-bang", "from-child", "3/3"):
        assert expected in printed
    assert "verbose" not in printed.lower() and "USDT" not in printed
    assert kernel.run("%%dlprof -q\n%%time\n5").value == "5"


def test_an_error_shows_the_line_and_keeps_the_profile(kernel):
    result = kernel.run("%%dlprof -o partial\n\nmodel(x)\nmodel(x[:, :1])")
    assert result.error == "RuntimeError"
    assert "----> 4 model(x[:, :1])" in result.traceback
    assert "dlprof_jupyter" not in result.traceback
    assert "stopped early" in result.displays[0]["text/plain"]
    assert kernel.run("int(partial.modules.calls[0])").value == "2"


def test_an_interrupt_keeps_the_profile(kernel):
    code = "%%dlprof -o cut\nmodel(x)\nprint('go', flush=True)\nwhile True: model(x)"
    result = kernel.run(code, on_print=lambda _: kernel.manager.interrupt_kernel())
    assert result.error == "KeyboardInterrupt"
    assert kernel.run("len(cut.ops) > 0").value == "True"
    assert kernel.run("model(x);").printed == ""


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("%%dlprof\nran = 1\nawait x", "top-level await"),
        ("%%dlprof --nope\nran = 1", "unrecognized arguments"),
        ("%dlprof --nope ran = 1", "unrecognized arguments"),
        ("%%dlprof -o 1x\nran = 1", "variable name"),
        ("%%dlprof --name 'open\nran = 1", "closing quotation"),
        ("%%dlprof --save no/folder\nran = 1", "does not exist"),
        ("%%dlprof -q\n%dlprof ran = 1", "cannot be nested"),
        ("%dlprof", "needs a statement"),
        ("%dldiff a", "Usage"),
        ("%dldiff x nothing", "x is a Tensor"),
    ],
)
def test_refusals_are_one_line_and_run_nothing(kernel, code, cause):
    result = kernel.run(code)
    assert (result.error, result.traceback) == ("UsageError", "")
    assert cause in result.printed
    assert kernel.run("'ran' in dir()").value == "False"


def test_a_syntax_error_records_nothing(kernel):
    result = kernel.run("%%dlprof\nx = = 1")
    assert (result.error, result.displays) == ("SyntaxError", [])


def test_dldiff_takes_variables_names_and_files(kernel):
    kernel.run("%dlprof -q -o first --save 'a b.dlprof' model(x)")
    kernel.run("%dlprof -q --name second model(x).relu()")
    for reference in ("first", "'a b.dlprof'"):
        assert "second takes" in kernel.run(f"%dldiff {reference} second").value
    assert kernel.run("d = %dldiff first second\n'appeared' in set(d.table.change)").value == "True"


@pytest.mark.slow
def test_project_shows_a_projection_and_keeps_the_value(kernel):
    result = kernel.run("%%dlprof --project -o p\nint(model(x).numel())")
    assert result.value == "576" and "Efficiency" in result.displays[1]["text/plain"]
    empty = kernel.run("%dlprof --project 6 * 7")
    assert empty.value == "42" and "no operators" in empty.printed


@pytest.mark.slow
def test_terminal_ipython(tmp_path):
    code = "%load_ext dlprof_jupyter\nimport torch\n%dltune\n%dlprof torch.ones(3).exp()"
    command = [sys.executable, "-m", "IPython", f"--ipython-dir={tmp_path}", "-c", code]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "In force: intra=" in printed and "aten::exp" in printed
