"""What is public stays as it is. Add to these lists; never change or remove an entry."""

import inspect
import pickle
import re
import subprocess
import sys
from contextlib import suppress
from graphlib import TopologicalSorter
from pathlib import Path

import grimp
import pytest

import dlprof_jupyter as dl
from dlprof_jupyter import nn
from dlprof_jupyter.analysis.findings.finding import Finding
from dlprof_jupyter.api.distributed import Scaling, ShardingPlan, TrainingTime
from dlprof_jupyter.api.optimization import Optimization
from dlprof_jupyter.api.prediction import Prediction
from dlprof_jupyter.api.profile import Comparison, Projection
from dlprof_jupyter.api.race import Race
from dlprof_jupyter.api.simulation import Simulation
from dlprof_jupyter.api.tuning import Tuning
from dlprof_jupyter.capture.recording import Recording
from dlprof_jupyter.cli import main
from dlprof_jupyter.notebook.magics import DlprofMagics, OptimizeMagic, ScaleMagic, TuneMagic
from dlprof_jupyter.optimization.catalogue import REMEDIES
from dlprof_jupyter.profiles.tables import SCHEMAS
from dlprof_jupyter.projection.results import COLUMNS
from dlprof_jupyter.simulation.collectives import Network
from dlprof_jupyter.threads.settings import ThreadSettings

REFERENCE = (Path(__file__).parents[1] / "docs/reference.md").read_text()
SIGNATURES = {
    dl.apply_remedies: "(step=None, model=None, optimizer=None, *, saved=None, **remedies)",
    dl.compare: "(a, b)",
    dl.graph_width: "(model, /, *inputs, **keywords)",
    dl.load: "(path_or_paths)",
    dl.optimize: "(step, model=None, optimizer=None, *, budget=300, allow=(), only=None, skip=(), "
    "quality=None, max_loss=None)",
    dl.race: "(functions, *, budget=120, quality=None, max_loss=None)",
    dl.plan_sharding: "(tables, indices, ranks=2, *, memory=None, network=None)",
    dl.predict: "(step, *inputs, threads=None, budget=300)",
    dl.record: "(name=None, full=False, memory=False)",
    dl.scale: "(step, model=None, *, layouts=None, batch=None, resize=None, budget=120, "
    "timeout=180)",
    dl.set_threads: "(intra=None, inter=None)",
    dl.simulate: "(profile, *, step=None, overheads='auto', kernels='measured', batch_scale=1, "
    "ranks=None, network=None, bandwidth_scale=1, faster=None, fuse=())",
    dl.tune: "(step, *, budget=40, objective='time')",
    dl.Profile.project: "(threads=None, *, budget=60)",
    dl.Profile.export: "(path, format=None)",
    dl.Profile.save: "(path)",
    nn.sigmoid_focal_loss: "(inputs, targets, alpha=0.25, gamma=2, reduction='none')",
    nn.Lamb: "(params, lr=0.001, betas=(0.9, 0.999), eps=1e-06, weight_decay=0.01)",
    nn.FrozenBatchNorm2d: "(num_features, eps=1e-05, *, relu=False)",
}
MEMBERS = {
    Projection: "projected_ms measured_ms efficiency coverage step_ms step_curve threads table "
    "primitives fusions ceilings notes",
    Prediction: "step_ms interval_ms parts peak_bytes threads depends_on_data table notes",
    Optimization: "speedup interval remedies trials tolerance notes code apply undo difference "
    "is_applied",
    Race: "table best",
    Scaling: "ranks threads batch table profile notes command project measure_network "
    "time_to_train",
    Simulation: "step_ms unchanged_ms speedup measured_ms active_ms kernel_sum_ms idle "
    "critical_path timeline by_rank overheads network notes",
    ShardingPlan: "name placement step_ms table reuse_factors notes measure",
    TrainingTime: "table ranks local_batch total_ms",
    Network: "ranks table ms",
    Tuning: "intra inter replicas speedup trials apply",
    ThreadSettings: "intra inter scheduler_pools pools usable_cores warnings",
    Comparison: "table settings notes basis a_ms b_ms difference_ms a_median_ms b_median_ms",
    Finding: "id title evidence saving_ms method code module remedy",
    Recording: "profile step",
    dl.Profile: "name source wall_ms stats environment notes damaged findings project projection "
    f"plot save export {' '.join(SCHEMAS)}",
}
FLAGS = {
    "dlprof": "-o --output --name --full --memory --project --save -q --quiet",
    "dlopt": "-o --output --budget --allow --only --skip --quality --max-loss",
    "dltune": "-o --output --budget --objective",
    "dlscale": "-o --output --model --batch --layouts --budget --timeout",
}
COMMANDS = {
    "run": "--full --memory --name --save --html -q --quiet",
    "report": "--json --html",
    "diff": "--fail-above",
}


def test_the_public_names():
    functions = {one.__name__ for one in SIGNATURES if "." not in one.__qualname__}
    assert {*dl.__all__, *nn.__all__} == {*functions, "DlprofError", "Profile"}
    released = "allocator cut_backward fused_optimizer focal_loss channels_last bf16 winograd"
    released += " fold_norm onednn_linear prepack fuse_depthwise int8 scheduler compile"
    assert set(released.split()) <= REMEDIES.keys()


@pytest.mark.parametrize("function", SIGNATURES, ids=lambda one: one.__name__)
def test_signatures(function):
    parameters = inspect.signature(function).parameters.values()
    bare = [one.replace(annotation=one.empty) for one in parameters if one.name != "self"]
    assert str(inspect.Signature(bare)) == SIGNATURES[function]
    assert function.__name__ + SIGNATURES[function] in REFERENCE
    assert pickle.loads(pickle.dumps(function)) is function and function.__doc__


@pytest.mark.parametrize("result", MEMBERS)
def test_the_members_of_results(result):
    listed = set(MEMBERS[result].split())
    assigned = re.findall(r"\bself\.(\w+)", inspect.getsource(result))
    members = {*dir(result), *getattr(result, "__dataclass_fields__", ()), *assigned}
    assert listed <= members
    assert [one for one in listed if not re.search(rf"`\.?{one}[`(]", REFERENCE)] == []


@pytest.mark.parametrize(
    "magic", [DlprofMagics.dlprof, OptimizeMagic.dlopt, TuneMagic.dltune, ScaleMagic.dlscale]
)
def test_the_help_of_a_magic_lists_its_flags(magic):
    usage, options = magic.__doc__.split("options:")
    assert f"usage: %%{magic.__name__} [" in usage
    assert set(re.findall(r"(?<![\w-])--?[a-z][a-z-]*", options)) == set(
        FLAGS[magic.__name__].split()
    )


@pytest.mark.parametrize("command", COMMANDS)
def test_the_flags_of_commands(command, capsys):
    with suppress(SystemExit):
        main([command, "--help"])
    flags = set(re.findall(r"(?<![\w-])--?[a-z][a-z-]*", capsys.readouterr().out))
    assert flags == {"-h", "--help", *COMMANDS[command].split()}


@pytest.mark.parametrize("table", COLUMNS)
def test_the_reference_pins_the_columns_of_projections(table):
    assert "| " + ", ".join(f"`{column}`" for column in COLUMNS[table]) + " |" in REFERENCE


def test_no_modules_import_each_other_in_a_circle():
    graph = grimp.build_graph("dlprof_jupyter", cache_dir=None)
    imports = {one: graph.find_modules_directly_imported_by(one) for one in graph.modules}
    TopologicalSorter(imports).prepare()


@pytest.mark.slow
def test_reading_printing_and_listing_a_profile_import_nothing_slow():
    code = f"""
import sys
import dlprof_jupyter as dl
import dlprof_jupyter.notebook.bridge, dlprof_jupyter.notebook.magics
assert not {{"torch", "pandas"}} & set(sys.modules)
from dlprof_jupyter.views.catalogue import views_of
profile = dl.load({str(Path(__file__).parent / "fixtures/format-2.dlprof")!r})
assert isinstance(profile, dl.Profile)
repr(profile), profile._repr_html_(), repr(dl.compare(profile, profile)), views_of(profile)
assert not {{"torch", "bokeh", "scipy.special"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)
