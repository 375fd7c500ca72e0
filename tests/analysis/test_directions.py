"""Which of a linear layer's two backward products is the weight's."""

import pytest
import torch

import dlprof_jupyter as dl

pytestmark = pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="needs MKL")

GRADIENTS = {
    "dense": lambda y: y.backward(torch.randn_like(y)),
    "expanded": lambda y: y.sum().backward(),
    "expanded rows": lambda y: y.sum(0).square().sum().backward(),
    "transposed": lambda y: y.backward(torch.randn(y.shape[::-1]).permute(*range(y.ndim)[::-1])),
}
INPUTS = {
    "plain": lambda rows, width: torch.randn(rows, width),
    "transposed": lambda rows, width: torch.randn(width, rows).t(),
    "sequences": lambda rows, width: torch.randn(2, rows // 2, width),
}


@pytest.mark.parametrize("gradient", GRADIENTS)
@pytest.mark.parametrize("sizes", [(64, 100, 30), (64, 32, 32), (32, 32, 32)])
@pytest.mark.slow
def test_the_product_for_the_weights(sizes, gradient, subtests):
    rows, width, outputs = sizes
    for layout, make in INPUTS.items():
        for bias in (True, False):
            for needs in (["weights"], ["data"], ["data", "weights"]):
                layer = torch.nn.Linear(width, outputs, bias).requires_grad_("weights" in needs)
                batch = make(rows, width).requires_grad_("data" in needs)
                with dl.record() as r:
                    GRADIENTS[gradient](layer(batch))
                calls = r.profile.primitives.query("phase == 'backward'")
                with subtests.test(layout=layout, bias=bias, needs=needs):
                    assert sorted(calls["direction"]) == [f"backward_{one}" for one in needs]
                    if width != outputs and len(needs) == 2:
                        weights = calls[calls["direction"] == "backward_weights"].iloc[0]
                        assert weights["problem"].endswith(f"k{rows}")
