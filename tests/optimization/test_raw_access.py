"""Code that reads a tensor without going through torch, on a branch that no trial ran."""

import copy
import shutil
from functools import partial

import pytest
import torch
from torch import nn
from torch.autograd import Variable
from torch.utils import cpp_extension, dlpack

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


class Head(nn.Module):
    def decode(self, raw):
        return Variable(raw).view(-1)


class WithHead(Net):
    def __init__(self):
        super().__init__()
        self.head = Head()

    def forward(self, images):
        return self.head.decode(self.conv(self.stem(images)))


class WithUnusedMethod(Net):
    def prepare(self, images):
        return Variable(images)


def through_dlpack(raw):
    return torch.from_dlpack(dlpack.to_dlpack(raw)).view(-1)


def imported_late(raw):
    from torch.autograd import Variable as Wrapped

    return Wrapped(raw).view(-1)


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


@pytest.mark.parametrize(
    "make",
    [
        partial(Net, through_dlpack),
        partial(Net, imported_late),
        partial(Net, partial(torch.no_grad()(through_dlpack))),
        partial(Net, lambda raw: torch.autograd.Variable(raw).view(-1)),
        WithHead,
    ],
)
def test_it_meets_ordinary_tensors_and_other_blocks_stay_folded(make):
    model, twin = pair(make())
    compare(model, twin)
    assert (norms_run(model), norms_run(twin)) == (0, 1)


def test_a_method_that_no_call_reaches_costs_nothing():
    model, _ = pair(WithUnusedMethod())
    assert norms_run(model) == 0


def test_a_hook_that_is_added_later_meets_an_ordinary_tensor():
    (model, twin), seen = pair(Net()), []
    compare(model, twin)
    for one in (twin, model):
        hook = one.norm.register_forward_pre_hook(lambda _, x: seen.append(through_dlpack(*x)))
    compare(model, twin)
    close(*seen)
    hook.remove()
    assert norms_run(model) == 0


def flattened(raw):
    return raw.flatten()


class Flattens(nn.Module):
    def forward(self, raw):
        return flattened(raw)


class ReadsRaw(nn.Module):
    def forward(self, raw):
        return through_dlpack(raw)


def reads_raw(_, raw):
    return through_dlpack(raw)


LATER_CHANGES = {
    "module": lambda patch, net: patch.setattr(net, "norm", ReadsRaw()),
    "attribute": lambda patch, net: patch.setattr(net, "use", through_dlpack),
    "forward": lambda patch, net: patch.setitem(vars(net.norm), "forward", through_dlpack),
    "method": lambda patch, net: patch.setattr(Flattens, "forward", reads_raw),
    "global": lambda patch, net: patch.setitem(globals(), "flattened", through_dlpack),
}


@pytest.mark.parametrize("change", LATER_CHANGES)
def test_code_that_is_put_in_later_meets_ordinary_tensors(change, monkeypatch):
    net = Net()
    net.norm, net.conv = Flattens(), nn.Sequential(nn.Conv2d(4, 4, 3), batch_norm(4))
    model, twin = pair(net)
    compare(model, twin)
    for one in (model, twin):
        LATER_CHANGES[change](monkeypatch, one)
    compare(model, twin)


@pytest.mark.slow
@pytest.mark.skipif(not all(map(shutil.which, ("c++", "ninja"))), reason="needs c++ and ninja")
def test_an_extension_that_reads_memory_finds_it_in_order(tmp_path):
    source = tmp_path / "flat.cpp"
    source.write_text(IN_MEMORY_ORDER)
    extension = cpp_extension.load("flat", [str(source)], build_directory=str(tmp_path))
    for use in (extension.flat, lambda raw: extension.flat(raw)):
        compare(*pair(Net(use)))
