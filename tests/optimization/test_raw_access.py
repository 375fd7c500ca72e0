"""Code that reads a tensor without going through torch, on a branch that no trial ran."""

import copy
import os
import shutil
import subprocess
import sys
from functools import partial
from textwrap import dedent

import pytest
import torch
from torch import nn
from torch.autograd import Variable
from torch.utils import dlpack

import dlprof_jupyter as dl

from support.zoo import batch_norm

IN_MEMORY_ORDER = """
#include <ATen/ops/from_blob.h>
#include <torch/csrc/utils/pybind.h>
at::Tensor flat(const at::Tensor& x) { return at::from_blob(x.data_ptr(), {x.numel()}).clone(); }
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("flat", &flat); }
"""
close = partial(torch.testing.assert_close, atol=2e-4, rtol=2e-4)


class Net(nn.Module):
    def __init__(self, use=None):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(4, 4, 3), batch_norm(4))
        self.conv, self.norm, self.use = nn.Conv2d(4, 4, 3), batch_norm(4), use

    def forward(self, images):
        raw = self.conv(self.stem(images))
        return self.use(raw) if self.use else self.norm(raw)


def through_dlpack(raw):
    return torch.from_dlpack(dlpack.to_dlpack(raw)).view(-1)


class Tagged(torch.Tensor):
    pass


def fetched(raw):
    return getattr(torch.autograd, "Vari" + "able")(raw).view(-1)


def as_data(raw):
    (other := torch.empty(0)).data = raw
    return other


def pair(model):
    twin = copy.deepcopy(model.eval())
    dl.apply_remedies(model=model, fold_norm=True, channels_last=True, prepack=True)
    return model, twin


@torch.no_grad()
def compare(model, twin):
    images = torch.randn(2, 4, 9, 9)
    close(model(images), twin(images))


@torch.no_grad()
def norms_run(model):
    with torch.profiler.profile() as profiler:
        model(torch.randn(2, 4, 9, 9))
    return sum(one.name == "aten::batch_norm" for one in profiler.events())


USES = {
    "dlpack": through_dlpack,
    "getattr": fetched,
    "Variable": lambda raw: Variable(raw).view(-1),
    "as_subclass": lambda raw: raw.as_subclass(Tagged).view(-1).as_subclass(torch.Tensor),
    "Tensor": lambda raw: torch.Tensor(raw).sum(1),
    "FloatTensor": torch.FloatTensor,
    "both alive": lambda raw: torch.Tensor(raw) + raw,
    "_make_subclass": partial(torch.Tensor._make_subclass, torch.Tensor),
    "nested": lambda raw: torch.nested.nested_tensor([raw])[0],
}
CONSTRUCTORS = {
    "Tensor": torch.Tensor,
    "FloatTensor": torch.FloatTensor,
    "subclass": Tagged,
    "_make_subclass": partial(torch.Tensor._make_subclass, nn.Parameter),
    "tensor": torch.tensor,
    "as_tensor": partial(torch.as_tensor, dtype=torch.float64),
    "asarray": partial(torch.asarray, copy=True, requires_grad=False),
    "asarray in another type": partial(torch.asarray, dtype=torch.float64, requires_grad=False),
    "new": torch.empty(0).new,
    "new_tensor": torch.empty(0).new_tensor,
    "data": as_data,
}


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", CONSTRUCTORS)
def test_constructors_give_the_usual_layout_and_links_in_the_call_and_after_it(name, mode):
    def seen(raw):
        made = CONSTRUCTORS[name](raw)
        return made.stride(), made.data_ptr() == raw.data_ptr(), made.requires_grad, made.tolist()

    if mode is torch.inference_mode and name == "_make_subclass":
        mode = torch.no_grad
    found, images = [], torch.randn(2, 4, 9, 9)
    for model in pair(Net()):
        kept = []
        with mode():
            model.use = kept.append
            model(images)
            model.use = seen
            found.append((model(images), seen(kept[0])))
    close(*found)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("use", USES)
def test_torchs_own_entries_get_the_values_and_the_norms_stay_folded(use):
    model, twin = pair(Net())
    compare(model, twin)
    assert (norms_run(model), norms_run(twin)) == (0, 2)
    model.use = twin.use = USES[use]
    compare(model, twin)


def in_a_new_process(code):
    """What it imports would hold the remedies back in all later tests."""
    start = f"import runpy; globals().update(runpy.run_path({__file__!r}))\n"
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", start + dedent(code)], check=True, env=environment)


@pytest.mark.slow
def test_to_dlpack_held_by_name_limits_the_remedies_in_the_search_too():
    in_a_new_process("""
        from dlprof_jupyter.base.progress import Deadline
        from dlprof_jupyter.optimization.layers.raw_access import limit_in_words
        from dlprof_jupyter.optimization.step_search import pool_like_the_caller

        assert not limit_in_words()
        held = [dlpack.to_dlpack]
        model, twin = pair(Net())
        assert (norms_run(model), norms_run(twin)) == (1, 2)
        model.use = twin.use = lambda raw: torch.from_dlpack(held[0](raw)).view(-1)
        compare(model, twin)
        with pool_like_the_caller(Deadline(100)) as pool:
            assert "to_dlpack" in pool.host(limit_in_words).call(str)
    """)


@pytest.mark.slow
@pytest.mark.skipif(not all(map(shutil.which, ("c++", "ninja"))), reason="needs c++ and ninja")
def test_an_extension_that_reads_memory_finds_it_in_order(tmp_path):
    (source := tmp_path / "flat.cpp").write_text(IN_MEMORY_ORDER)
    load = f"cpp_extension.load('flat', [{str(source)!r}], build_directory={str(tmp_path)!r})"
    first_loaded_inside_forward = f"""
        from torch.utils import cpp_extension
        model, twin = pair(Net())
        assert norms_run(model) == 0
        model.use = twin.use = lambda raw: {load}.flat(raw)
        compare(model, twin)
        compare(model, twin)
    """
    loaded_before_and_found_later = f"""
        from torch.utils import cpp_extension
        flat, later = {load}.flat, {{}}
        model, twin = pair(Net(lambda raw: later.get("use", torch.flatten)(raw)))
        compare(model, twin)
        later["use"] = flat
        compare(model, twin)
        assert (norms_run(model), norms_run(twin)) == (0, 1)
    """
    in_a_new_process(first_loaded_inside_forward)
    in_a_new_process(loaded_before_and_found_later)
