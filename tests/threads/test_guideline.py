import os

import pytest
import torch
from torch import nn

import dlprof_jupyter as dl
from dlprof_jupyter.machine.topology import Core, Topology, read_topology
from dlprof_jupyter.threads.graph_width import width_of
from dlprof_jupyter.threads.guideline import recommendations


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_seven_convolutions_in_three_layers(mode):
    branches = [nn.Sequential(*(nn.Conv2d(2, 2, 1) for _ in range(n))) for n in (1, 2, 3, 1)]
    with mode():
        assert width_of(lambda: [one(torch.ones(1, 2, 4, 4)) for one in branches]) == 7 / 3


def test_lookups_displace_products_and_backward_never_counts():
    tables, top = [nn.Embedding(5, 2) for _ in range(4)], nn.Linear(8, 1)
    indices = torch.zeros(3, dtype=torch.long)
    assert width_of(lambda: top(torch.cat([t(indices) for t in tables], 1)).sum().backward()) == 4
    assert width_of(lambda: top(torch.ones(2, 8, requires_grad=True)).sum().backward()) == 1
    assert width_of(lambda: torch.ones(2) + 1) == 1


def test_a_chain_through_an_in_place_write_is_a_chain():
    def step():
        x, buffer = torch.ones(4, 4), torch.zeros(4, 4)
        buffer[0] = (x @ x)[0]
        return buffer @ x

    assert width_of(step) == 1


def test_hugging_face_models():
    import transformers

    small = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16, 32, 64])
    resnet = transformers.ResNetForImageClassification(small).eval()
    # The first stage needs no projection at these sizes, so ResNet-50's 54 becomes 53.
    assert width_of(lambda: resnet(torch.ones(1, 3, 32, 32))) == 53 / 50
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 9}
    bert, tokens = transformers.BertModel(transformers.BertConfig(**sizes)), torch.ones(1, 4).long()
    # Words, positions and token types are looked up side by side.
    assert width_of(lambda: bert(input_ids=tokens)) == 3


@pytest.mark.slow
def test_graph_width_runs_a_copy_and_prints_the_guideline(capsys):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    assert (
        dl.graph_width(lambda x, y: model(x) + model(y), torch.ones(2, 4), y=torch.ones(2, 4)) == 2
    )
    assert model[1].num_batches_tracked == 0
    assert "Intel's guide" in "".join(capsys.readouterr())


def test_recommendations():
    def advice(width, topology):
        return [one[1:] for one in recommendations(width, topology)]

    assert advice(4.3, Topology.uniform(24, 2, 2)) == [(4, 12), (48, 48), (2, 24), (2, 48)]
    assert advice(8, Topology.uniform(96, quota=4.5))[:2] == [(4, 1), (96, 96)]


def test_topology_of_the_allowed_cpus(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2, 4}, raising=False)
    files = {
        "sys/devices/cpu_atom/cpus": "4-5",
        "proc/self/cgroup": "0::/",
        "sys/fs/cgroup/cpu.max": "250000 100000",
    }
    for cpu, (siblings, socket) in enumerate([("0-1", 0)] * 2 + [("2-3", 1)] * 2 + [("4", 1)]):
        folder = f"sys/devices/system/cpu/cpu{cpu}"
        files[f"{folder}/topology/thread_siblings_list"] = siblings
        files[f"{folder}/topology/physical_package_id"] = str(socket)
        files[f"{folder}/node{socket}/cpulist"] = ""
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    topology = read_topology(tmp_path)
    assert topology == Topology((Core((0, 1)), Core((2,), 1, 1), Core((4,), 1, 1, True)), 2.5)
    nodes = {core.node for core in topology.cores}
    assert (topology.usable, topology.sockets, len(nodes)) == (2, 2, 2)
