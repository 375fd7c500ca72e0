"""The ways in which people run models."""

import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import transformers
from torch import nn

import dlprof_jupyter as dl
from dlprof_jupyter.capture import sampler
from dlprof_jupyter.torch_compat.profiler_session import EventReader

from support.models import Net, Trainer, calls

IMAGES = torch.ones(2, 3, 16, 16)


def test_data_loader_workers_neither_record_nor_print(capfd):
    def multiply(batch):
        assert not torch.autograd.profiler._is_profiler_enabled
        torch.ones(16, 16) @ torch.ones(16, 16)
        return torch.utils.data.default_collate(batch)

    trainer = Trainer()
    with dl.record(memory=True) as r:
        trainer.train(4, num_workers=2, collate_fn=multiply, multiprocessing_context="fork")
    assert len(r.profile.steps) == 4
    assert calls(r.profile, "aten::conv2d") == 8
    assert not r.profile.stats.sampled
    assert capfd.readouterr() == ("", "")


def test_training_on_another_thread():
    worker = threading.Thread(target=Trainer().train, args=(5,))
    with dl.record() as r:
        worker.start()
        worker.join()
    assert len(r.profile.steps) == 5
    assert calls(r.profile, "aten::convolution_backward") == 10
    assert r.profile.primitives["op"].notna().all()
    assert (r.profile.phases["total_ms"] > 0).all()


def test_a_pool_of_threads_that_already_existed():
    model = Net()
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(model, [IMAGES] * 4))
        with dl.record() as r:
            list(pool.map(model, [IMAGES] * 12))
    assert calls(r.profile, "aten::conv2d") == 24
    assert r.profile.modules.set_index("path").loc["model.head", "calls"] == 12


@pytest.mark.slow
def test_windows_survive_a_thread_that_is_always_inside_an_operator(monkeypatch):
    monkeypatch.setattr(sampler, "WHOLE_EVENTS", 1000)
    monkeypatch.setattr(sampler, "_LIMITS_BESIDE_THREADS", (100_000_000, -1 << 40))
    stop, square, trainer = threading.Event(), torch.ones(200, 200), Trainer()

    def churn():
        while not stop.is_set():
            with torch.profiler.record_function("background"):
                (square @ square).exp()

    worker = threading.Thread(target=churn)
    worker.start()
    try:
        with dl.record() as r:
            trainer.train(300)
    finally:
        stop.set()
        worker.join()
    assert len(r.profile.steps) == 300
    assert calls(r.profile, "aten::conv2d") == pytest.approx(600, abs=10)


def test_recording_from_another_thread():
    def profile():
        with dl.record() as r:
            Trainer().train(3)
        return r.profile

    with ThreadPoolExecutor(1) as pool:
        assert len(pool.submit(profile).result().steps) == 3


class TestCompiled:
    @pytest.fixture(autouse=True)
    def graphs(self):
        torch.compiler.reset()
        self.built = []
        with warnings.catch_warnings():
            warnings.simplefilter("error", UserWarning)
            yield

    def backend(self, graph, inputs):
        self.built.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    def test_compiling_is_shown_apart_and_not_repeated(self):
        with dl.record() as r:
            model = torch.compile(Net(), backend=self.backend, fullgraph=True)
            for _ in range(3):
                model(IMAGES).sum().backward()
        model(IMAGES)
        profile = r.profile
        assert len(self.built) == 1
        assert profile.modules[["path", "type", "calls"]].values.tolist() == [["model", "Net", 3]]
        assert profile.modules["backward_ms"][0] > 0
        assert calls(profile, "aten::mkldnn_convolution") == 6
        assert not profile.ops["name"].str.contains("compile|dynamo_timed").any()
        modules_ms = profile.modules[["forward_ms", "backward_ms"]].values.sum()
        assert 0 < profile.stats.compile_ms <= profile.wall_ms - modules_ms

    def test_a_model_compiled_earlier_is_not_compiled_again(self):
        model = torch.compile(Net(), backend=self.backend)
        model(IMAGES)
        with dl.record() as r:
            model(IMAGES)
        assert len(self.built) == 1
        assert r.profile.stats.compile_ms == 0

    def test_a_compiled_function_is_one_row(self):
        net = Net()
        function = torch.compile(lambda images: net(images).sin(), backend=self.backend)
        function(IMAGES)
        with dl.record() as r:
            function(IMAGES).sum().backward()
        assert len(self.built) == 1
        assert r.profile.modules[["type", "calls"]].values.tolist() == [["compiled", 1]]
        assert r.profile.modules["backward_ms"][0] > 0

    @pytest.mark.slow
    def test_a_whole_step_with_graph_breaks(self):
        def run():
            trainer = Trainer()

            def step():
                trainer.optimizer.zero_grad()
                trainer.model(IMAGES).sum().backward()
                trainer.optimizer.step()

            compiled = torch.compile(step, backend=self.backend)
            for _ in range(4):
                compiled()
            return trainer.model.head.weight

        expected, graphs = run(), len(self.built)
        torch.compiler.reset()
        with dl.record() as r:
            assert torch.equal(run(), expected)
        assert len(self.built) == 2 * graphs
        assert calls(r.profile, "aten::convolution_backward") == 8


def test_the_transformer_fast_path_still_runs():
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 2).eval()
    with dl.record() as r, torch.inference_mode():
        encoder(torch.ones(2, 5, 16))
    assert calls(r.profile, "aten::_transformer_encoder_layer_fwd") == 2


def test_autocast_counts_each_product_once():
    layer, stack = nn.Linear(32, 16), torch.ones(2, 8, 8, dtype=torch.bfloat16)
    with dl.record() as r, torch.autocast("cpu", torch.bfloat16):
        layer(torch.ones(8, 32))
        stack.bmm(stack)
    flops = r.profile.ops.groupby("name")["flops"].sum()
    assert (flops["aten::addmm"], flops["aten::bmm"]) == (2 * 8 * 32 * 16, 2 * 2 * 8**3)


@pytest.mark.slow
def test_a_hugging_face_model_trains_and_generates():
    config = transformers.GPT2Config(
        n_layer=1, n_embd=32, n_head=2, vocab_size=50, bos_token_id=None, eos_token_id=None
    )
    model, tokens = transformers.GPT2LMHeadModel(config), torch.ones(2, 6, dtype=torch.long)
    with dl.record() as training:
        model(tokens, labels=tokens).loss.backward()
    with dl.record() as generating:
        model.eval().generate(tokens, max_new_tokens=5, pad_token_id=0)
    modules = training.profile.modules.set_index("path")
    assert modules.loc["model.transformer.h.0.mlp.c_fc", "backward_ms"] > 0
    assert training.profile.phases.set_index("phase").loc["loss", "total_ms"] > 0
    assert len(generating.profile.steps) == 5


def test_a_block_with_no_torch_work():
    with dl.record() as r:
        sum(range(1000))
    assert r.profile.ops.empty
    assert repr(r.profile).startswith("No PyTorch operators ran")


def test_device_events_are_told_from_host_events():
    def raw(name, device="CPU", correlation=0, linked=0):
        values = {
            "name": name,
            "device_type": getattr(torch.autograd.DeviceType, device),
            "correlation_id": correlation,
            "linked_correlation_id": linked,
            **dict.fromkeys(("start_ns", "device_index", "is_user_annotation"), 0),
            **dict.fromkeys(("end_ns", "device_resource_id"), 7),
            **{name: [] for name in ("structured_input_shapes", "shapes", "dtypes")},
            **{name: [] for name in ("structured_input_strides", "concrete_inputs")},
            "sequence_nr": -1,
        }
        return SimpleNamespace(**{key: lambda v=value: v for key, value in values.items()})

    raws = [
        raw("aten::mm", correlation=3),
        raw("cudaLaunchKernel", correlation=90, linked=3),
        raw("sgemm", "CUDA", correlation=90, linked=3),
        raw("Memcpy HtoD", "CUDA", correlation=91),
        raw("cudaDeviceSynchronize", correlation=92),
        raw("cudaEventQuery", correlation=93),
    ]
    result = SimpleNamespace(events=lambda: raws, experimental_event_tree=list)
    events, work = EventReader({}).read(result, on_gpu=True)
    assert [event.signature.name for event in events] == ["aten::mm"]
    assert [(one.is_kernel, one.launcher) for one in work.events] == [
        (True, events[0]),
        (False, None),
    ]
    assert [call.launch for call in work.calls] == [90, 92] and work.launches == {0: 90, 1: 91}
