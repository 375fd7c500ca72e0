from contextlib import ExitStack

import pytest
import torch

import dlprof_jupyter as dl


@pytest.fixture
def engine(engines_export_here, monkeypatch, tmp_path_factory):
    """`engine.on(model, name)` applies one until the test ends. Gradients are off."""
    monkeypatch.setenv("DLPROF_CACHE", str(tmp_path_factory.mktemp("cache")))
    with ExitStack() as stack, torch.no_grad():

        def on(model, name="onnxruntime", settings=True):
            stack.callback(dl.apply_remedies(model=model, **{name: settings}))
            return model

        engines_export_here.on = on
        yield engines_export_here
