"""The ways around what torch 2.8 lacks give what a newer torch does."""

import pytest
import torch

import dlprof_jupyter as dl
from dlprof_jupyter.torch_compat import event_inputs, profiler_session, write_watch

from support.models import Trainer


def test_the_tree_of_events_has_the_same_shapes_and_strides(monkeypatch):
    def call_sites():
        trainer, parts = Trainer(), [torch.ones(400, 300).t(), torch.ones(300, 500)]
        with dl.record(full=True) as recording:
            trainer.train(1)
            torch.cat(parts, 1)
        sites = recording.profile.call_sites
        strides = sites["strides"][sites["name"] == "aten::cat"].str.cat()
        return set(zip(sites["name"], sites["shapes"].fillna(""), strict=True)), strides

    usual = call_sites()
    monkeypatch.setattr(profiler_session, "inputs_in", event_inputs.FromTree)
    assert call_sites() == usual and "[1, 300]" in usual[1]


def test_an_address_is_read_without_a_write():
    tensor = torch.ones(5, 4)[2:].detach()
    address = tensor.data_ptr()
    torch._lazy_clone(tensor)
    assert write_watch._address_in_older_torch(tensor) == address
    assert torch._C._is_cow_tensor(tensor)


def test_an_engine_says_which_torch_it_needs(monkeypatch):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.9.1"))
    with pytest.raises(dl.DlprofError, match=r"needs torch 2\.11 or newer, and this is 2\.9\.1"):
        dl.apply_remedies(model=torch.nn.Linear(2, 2), openvino=True)
