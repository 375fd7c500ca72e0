"""The manual's snippets run, its links lead somewhere, and its reference is complete."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
from jupyter_client.manager import run_kernel

import dlprof_jupyter as dl
from dlprof_jupyter.optimization.catalogue import REMEDIES
from dlprof_jupyter.profiles.facts import Environment, Stats
from dlprof_jupyter.profiles.tables import SCHEMAS

from support.lab import kernel_environment

PROJECT = Path(__file__).parents[1]
PAGES = {page.stem: page for page in (PROJECT / "README.md", *sorted(PROJECT.glob("docs/*.md")))}
REFERENCE = PAGES["reference"].read_text()
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.S | re.M)
HEADING = re.compile(r"^#+ (.*)$", re.M)
# These install the package or start Lab, as tests/test_packaging.py and the browser tests do.
SETS_UP = re.compile(r"scripts/|(\w+/bin/)?(pip|python -m ipykernel) install ")

SHORT_SEARCHES = """
from dlprof_jupyter.distributed import scaling
from dlprof_jupyter.optimization.catalogue import REMEDIES
from dlprof_jupyter.trials import timing

# Less work rather than less time, so that a busy machine does not run out of budget.
scaling._MOST_SECONDS, timing._LOOKS = 0.3, (3,)
for name in REMEDIES.keys() - {"fused_optimizer", "channels_last"}:
    del REMEDIES[name]
"""
THE_USERS_OWN = """
%reset -f
%load_ext dlprof_jupyter
%dltune reset
import torch
from torch import nn
import dlprof_jupyter as dl

model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(288, 4))
optimizer, loss_of = torch.optim.AdamW(model.parameters()), nn.CrossEntropyLoss()
images, labels = torch.randn(8, 3, 8, 8), torch.randint(4, (8,))
inputs, larger_batch = images, (images.repeat(4, 1, 1, 1), labels.repeat(4))

def step(batch=(images, labels)):
    optimizer.zero_grad()
    loss = loss_of(model(batch[0]), batch[1])
    loss.backward()
    optimizer.step()
    return loss

def train_one_epoch():
    for _ in range(5):
        step()
"""
BEFORE_A_SECTION = {
    "Placing embedding tables": """
tables, indices = [(1000, 16), (300, 8)], [torch.randint(300, (32, 4)), torch.randint(300, (32, 2))]
network = scaling.measure_network(budget=1)
""",
    "Simulating a step": f"""
from pathlib import Path
for cell in __import__("nbformat").read({str(PROJECT / "examples/gpu_trace.ipynb")!r}, 4).cells:
    if cell.cell_type == "code":
        exec(cell.source.replace("%load_ext", "import"))
        break
for rank, path in enumerate(paths):
    Path(f"rank{{rank}}.json").write_bytes(Path(path).read_bytes())
""",
}
TRAIN_PY = """
import os
import torch

model = torch.nn.Conv2d(3, 8, 3)
if "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters())
for _ in range(6):
    optimizer.zero_grad()
    model(torch.ones(4, 3, 16, 16)).sum().backward()
    optimizer.step()
if "RANK" in os.environ:
    torch.distributed.destroy_process_group()
"""


class Block(NamedTuple):
    section: str
    code: str


def blocks_of(page, language):
    text = PAGES[page].read_text()
    return [
        Block(HEADING.findall(FENCE.sub("", text[: block.start()]))[-1], block[2])
        for block in FENCE.finditer(text)
        if block[1] == language
    ]


def commands_of(page):
    lines = [line for block in blocks_of(page, "sh") for line in block.code.splitlines()]
    return [line for line in lines if not SETS_UP.match(line)]


def run(command, folder, **variables):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path} | variables
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, f"{command}\n{done.stdout}\n{done.stderr}"


@pytest.fixture(scope="module")
def run_cell(tmp_path_factory):
    folder = tmp_path_factory.mktemp("docs")
    variables = {"IPYTHONDIR": str(folder), "PYTHONPATH": str(PROJECT), "HF_HUB_OFFLINE": "1"}
    with run_kernel(cwd=folder, env=kernel_environment() | variables) as kernel:

        def run_cell(code):
            reply = kernel.execute_interactive(code, timeout=240, stop_on_error=False)["content"]
            assert reply["status"] == "ok", f"{code}\n{reply['ename']}: {reply['evalue']}"

        run_cell(SHORT_SEARCHES)
        yield run_cell


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if page != "architecture" and blocks_of(page, "python")]
)
def test_the_python_of_a_page(run_cell, page):
    run_cell(THE_USERS_OWN)
    set_ups = dict(BEFORE_A_SECTION)
    for section, code in blocks_of(page, "python"):
        run_cell(set_ups.pop(section, ""))
        run_cell(code if "%%dlopt" in code else re.sub(r"--budget \d+", "--budget 15", code))


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if commands_of(page)])
def test_the_commands_of_a_page(page, tmp_path):
    (tmp_path / "train.py").write_text(TRAIN_PY)
    for command in commands_of(page):
        # Two runs of one script differ by chance, and torchrun's default port may be taken.
        command = re.sub(r"--fail-above \d+", "--fail-above 1e9", command)
        run(["bash", "-c", command], tmp_path, PET_STANDALONE="1")


@pytest.mark.slow
def test_the_recipes_on_a_copy_of_the_package(tmp_path):
    unneeded = shutil.ignore_patterns("labextension")
    shutil.copytree(PROJECT / "dlprof_jupyter", tmp_path / "dlprof_jupyter", ignore=unneeded)
    for _, diff in blocks_of("architecture", "diff"):
        name, *lines = diff.splitlines(keepends=True)
        file = tmp_path / name.removeprefix("---").strip()
        for hunk in "".join(lines).split("@@\n"):
            old, new = (re.sub(f"(?m)^(?:[{sign}].*\n|.)", "", hunk) for sign in "+-")
            assert file.read_text().count(old) == 1, hunk
            file.write_text(file.read_text().replace(old, new))
    for _, code in blocks_of("architecture", "python"):
        if new_file := re.match(r"# (\S+\.py)\n", code):
            (tmp_path / new_file[1]).write_text(code)
        else:
            run([sys.executable, "-c", code], tmp_path, PYTHONPATH=str(tmp_path))


@pytest.mark.parametrize("page", PAGES)
def test_no_snippet_is_left_out(page):
    """An indented block, or one in another language, would escape the tests above."""
    text = PAGES[page].read_text()
    assert not re.search("```|~~~", FENCE.sub("", text))
    known = {"python", "sh", "text"} | ({"diff"} if page == "architecture" else set())
    assert {language for language, _ in FENCE.findall(text)} <= known


def test_each_set_up_has_its_section():
    sections = {block.section for page in PAGES for block in blocks_of(page, "python")}
    assert BEFORE_A_SECTION.keys() <= sections


@pytest.mark.parametrize("page", [*PAGES.values(), PROJECT / "CHANGELOG.md"], ids=lambda p: p.stem)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = HEADING.findall(FENCE.sub("", target.read_text()))
            anchors = [re.sub(r"[^\w -]", "", one.lower()).replace(" ", "-") for one in headings]
            assert anchor in anchors, (name, anchor)


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.*?\]\(docs/(\w+)\.md\)", PAGES["README"].read_text(), re.M)
    assert {"README", *listed} == PAGES.keys()


@pytest.mark.parametrize("remedy", REMEDIES)
def test_each_remedy_has_a_row(remedy):
    text = PAGES["optimizing"].read_text() + PAGES["inference"].read_text()
    assert re.search(rf"^\| (`\w+`, )*`{remedy}`(, `\w+`)* \|", text, re.M)


@pytest.mark.parametrize("table", SCHEMAS)
def test_the_reference_lists_each_tables_columns(profile, table):
    (row,) = re.findall(rf"^\| `{table}` \| (.*) \|$", REFERENCE, re.MULTILINE)
    columns = [column for column in getattr(profile, table) if column != "rank"]
    assert re.findall(r"`(\w+)`", row) == columns


def test_the_reference_names_every_function_and_figure():
    for name in (*dl.__all__, *Stats.__struct_fields__, *Environment.__struct_fields__):
        assert re.search(rf"`(dl\.)?{name}[`(]", REFERENCE), name
