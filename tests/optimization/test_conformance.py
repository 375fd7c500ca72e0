"""Every remedy in the catalogue, beside an untouched twin, through random things that users do."""

import copy
import io
import random

import pytest
import torch
from torch import nn
from torch.utils._pytree import keystr, tree_leaves, tree_leaves_with_path
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import dlprof_jupyter as dl
from dlprof_jupyter.optimization.catalogue import REMEDIES
from dlprof_jupyter.optimization.remedies.compile import Compile
from dlprof_jupyter.optimization.remedy import Stage

from support.zoo import PATHS, Zoo

LAYOUTS = [torch.contiguous_format, torch.channels_last]
OPTIMIZERS = [
    lambda weights: torch.optim.SGD(weights, 0.01, momentum=0.9, nesterov=True),
    lambda weights: torch.optim.AdamW(weights, 1e-3, eps=1e-2),
    lambda weights: torch.optim.AdamW(weights, 1e-3, eps=1e-2, fused=True),
    lambda weights: torch.optim.RMSprop(weights, 1e-4, eps=1e-2),
]


class User:
    """Each public method does one thing with a model, and returns all that it saw."""

    def __init__(self, seed):
        torch.manual_seed(seed)
        self.model = Zoo()
        self.model.stem.requires_grad_(False)
        self.optimizer = OPTIMIZERS[seed % 2](self.model.parameters())
        self._array = self.model.head.weight.detach().numpy()
        self._hooks, self._seen = [], []

    def trains(self, choose):
        images = self._images(choose)

        def closure():
            self.optimizer.zero_grad()
            logits = self.model(images)
            loss = self.model.criterion(logits, torch.rand(logits.shape).round())
            loss.backward()
            self._seen.append(nn.utils.clip_grad_norm_(self.model.parameters(), 1))
            return loss

        if choose([True, False]):
            return self.optimizer.step(closure)
        return closure(), self.optimizer.step()

    def infers(self, choose):
        with choose([torch.no_grad, torch.inference_mode])():
            return [self.model(self._images(choose), path) for path in ("logits", choose(PATHS))]

    def takes_another_path(self, choose):
        images = self._images(choose).requires_grad_()
        outputs = tree_leaves(self.model(images, choose(PATHS[:-1])))
        sources = [images, self.model.wide[0].weight, self.model.hidden.weight]
        loss = sum(one.square().mean() for one in outputs)
        return outputs, {"slopes": torch.autograd.grad(loss, sources, allow_unused=True)}

    def calls_the_parts(self, choose):
        model, images = self.model, self._images(choose)
        with torch.set_grad_enabled(choose([True, False])):
            raw = model.stem(images)
            parts = (model.norm, model.wide, model.wide[0], model.separable, model.separable[:2])
            return model.features(images), model.relu(-images), *(part(raw) for part in parts)

    def explains(self, choose):
        logits = self.model(self._images(choose), "stashes")
        stash, self.model.stash = self.model.stash, None
        return {"inner": (stash, {"slopes": torch.autograd.grad(logits[:, 0].sum(), stash)})}

    def takes_a_second_derivative(self, choose):
        images = self._images(choose).requires_grad_()
        (slope,) = torch.autograd.grad(self.model(images).sum(), images, create_graph=True)
        curve = torch.autograd.grad(slope.square().sum(), self.model.wide[0].weight)
        return {"slopes": (slope, curve)}

    def takes_a_jacobian(self, choose):
        images = self._images(choose)
        return torch.autograd.functional.jacobian(self.model, images, vectorize=True).sum((0, 1))

    def transforms(self, choose):
        was_training, images = self.model.training, self._images(choose)
        outputs = torch.func.vmap(self.model.eval())(images[None])
        self.model.train(was_training)
        self._seen.clear()
        return outputs

    def checkpoints_activations(self, choose):
        images = self._images(choose).requires_grad_()
        checkpoint(self.model, images, use_reentrant=choose([True, False])).sum().backward()
        return images.grad

    def counts_flops(self, choose):
        with FlopCounterMode(display=False) as counter, torch.no_grad():
            self.model(self._images(choose))
        return counter.get_total_flops()

    def autocasts(self, choose):
        with torch.autocast("cpu"), torch.no_grad():
            return self.model.hidden(torch.ones(2, 128))

    def uses_other_labels(self, choose):
        self.model.criterion.gamma = choose([1, 2.0, 3])
        targets = torch.rand(700, 50).round() - choose([0, 1]) * (torch.rand(700, 50) < 0.1)
        return self.model.criterion(torch.randn(700, 50), targets)

    def switches_mode(self, choose):
        choose([self.model, self.model, self.model.norm]).train(choose([True, False, False]))

    def serves(self, choose):
        with torch.no_grad():
            return [self.model.eval()(self._images(choose), "logits") for _ in range(3)]

    def freezes_or_unfreezes(self, choose):
        choose([self.model.stem, self.model.norm]).requires_grad_(choose([True, True, False]))

    def resumes(self, choose):
        torch.save((self.model.state_dict(), self.optimizer.state_dict()), file := io.BytesIO())
        weights, state = torch.load(io.BytesIO(file.getvalue()))
        self.model.load_state_dict(weights)
        self.optimizer.load_state_dict(state)
        self.optimizer = choose([self.optimizer, self.optimizer, self._made_anew()])
        self.optimizer.load_state_dict(state)
        return weights

    def uses_a_second_optimizer(self, choose):
        first, self.optimizer = self.optimizer, choose(OPTIMIZERS)(self.model.parameters())
        losses = [self.trains(choose) for _ in range(2)]
        self.optimizer = first
        return losses

    def edits_weights(self, choose):
        tensors = dict(self.model.named_parameters()) | dict(self.model.named_buffers())
        for name in (name for name in tensors if tensors[name].dim() and choose([True, False])):
            tensor = tensors[name]
            choose([tensor.data, tensor.detach(), tensor.detach().numpy()])[1:2] *= 0.5
            if choose([True, False, False]):
                tensor.data = tensor.data * 1.1
        self._array[2] += 0.25
        self.model.wide[1].eps = self.model.norm.eps = choose([1e-5, 0.1])

    def replaces_a_layer(self, choose):
        self.model.wide[2] = choose([nn.ReLU, nn.Tanh])()
        self.model.separable[3].weight = nn.Parameter(torch.randn(32, 32, 1, 1) / 6)

    def adds_or_removes_hooks(self, choose):
        while self._hooks and choose([True, True, False]):
            self._hooks.pop().remove()
        name = choose(["stem", "norm", "wide", "wide.1", "separable.3", "hidden"])
        module = self.model.get_submodule(name)
        keep = self._seen.append
        self._hooks.append(module.register_forward_hook(lambda _, __, out: keep(out.detach() + 0)))

    def copies(self, choose):
        other, images = copy.deepcopy(self.model), self._images(choose)
        other.hidden.weight.data.zero_()
        with torch.no_grad():
            return other(images), self.model(images)

    def _visible(self):
        seen, self._seen[:] = list(self._seen), []
        self.model.stash = None
        parameters = list(self.model.parameters())
        return {
            "inner": seen,
            "weights": self.model.state_dict(),
            "flat": nn.utils.parameters_to_vector(parameters),
            "flags": [one.requires_grad for one in parameters],
            "gradients": [one.grad for one in parameters],
            "optimizer": self.optimizer.state_dict(),
            "settings": [{**group, "params": None} for group in self.optimizer.param_groups],
            "modules": [(repr(one), "forward" in vars(one)) for one in self.model.modules()],
            "random": torch.get_rng_state(),
            "modes": torch._C._len_torch_function_stack(),
        }

    def _made_anew(self):
        return type(self.optimizer)(self.model.parameters(), fused=True)

    def _images(self, choose):
        images = torch.randn(choose([(2, 3, 8, 8), (2, 3, 8, 8), (3, 3, 9, 6)]))
        return (
            images.contiguous(memory_format=torch.channels_last)
            if choose(range(5)) == 0
            else images
        )


ACTIONS = [name for name in vars(User) if name[0] != "_"] + ["trains", "infers"] * 3


def assert_same(got, expected, tolerance, action):
    error = 2 * tolerance.gradients if tolerance.is_lossy else 2 * tolerance.outputs
    for (path, one), other in zip(tree_leaves_with_path(got), tree_leaves(expected), strict=True):
        where = f"{action} {keystr(path)}"
        if not isinstance(other, torch.Tensor):
            assert one == other, where
            continue
        assert one.shape == other.shape and (type(one) is type(other) or "inner" in where), where
        assert one.requires_grad == other.requires_grad, where
        assert one.dtype == other.dtype or (tolerance.is_lossy and "inner" in where), where
        # torch promises no layout for these, but code relies on a contiguous one.
        layouts = [torch.contiguous_format] if "slopes" in where else LAYOUTS
        for layout in (one for one in layouts if other.is_contiguous(memory_format=one)):
            assert one.is_contiguous(memory_format=layout), where
        gap, size = (one.double() - other.double()).norm(), other.double().norm()
        assert gap <= error * (size + 1e-2 * other.numel() ** 0.5), where


def conforms(names, seed, length, actions=None):
    user, twin = User(seed), User(seed)
    undo = dl.apply_remedies(None, user.model, user.optimizer, **dict.fromkeys(names, True))
    tolerance = max(REMEDIES[name].tolerance for name in names)
    actions = actions or [
        "switches_mode",
        *random.Random(seed).sample(ACTIONS, len(ACTIONS))[:length],
    ]
    try:
        for turn, action in enumerate([*actions, "infers", "trains"]):
            results = []
            for one in (user, twin):
                torch.manual_seed(turn)
                results.append(
                    (getattr(one, action)(random.Random(f"{seed} {turn}").choice), one._visible())
                )
            assert_same(*results, tolerance, f"{turn}: {action}")
    finally:
        undo()
    assert [set(vars(m)) for m in user.model.modules()] == [
        set(vars(m)) for m in twin.model.modules()
    ]


# What lasts cannot be tried in this process, and touches no model.
IN_PROCESS = [name for name, one in REMEDIES.items() if not (one.lasting_effect or one.family)]
COMPILERS = [name for name in IN_PROCESS if REMEDIES[name].stage is Stage.GRAPH]
HARMLESS = [name for name in IN_PROCESS if name not in COMPILERS and not REMEDIES[name].side_effect]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", [name for name in IN_PROCESS if name not in COMPILERS])
@pytest.mark.slow
def test_each_remedy(name, seed):
    conforms([name], seed, len(ACTIONS))


@pytest.mark.parametrize("seed", range(3, 15))
def test_remedies_together(seed):
    count = len(HARMLESS) if seed % 2 else 4
    conforms(random.Random(seed).sample(HARMLESS, count), seed, len(ACTIONS))


@pytest.mark.parametrize("name", COMPILERS)
@pytest.mark.slow
def test_each_compiler(name, monkeypatch):
    monkeypatch.setattr(Compile, "backend", "aot_eager")
    conforms([name], 0, len(ACTIONS))


@pytest.mark.slow
def test_inductor():
    conforms(["compile"], 1, 8)


@pytest.mark.parametrize("action", sorted(set(ACTIONS)))
@pytest.mark.parametrize("name", ["openvino", "onnxruntime"])
@pytest.mark.slow
def test_each_engine(name, action, engines_export_here):
    """An engine rests once a weight changes, so each action gets a model of its own."""
    conforms([name], 1, 0, ["serves", action, "serves"])
    assert engines_export_here.answers


@pytest.mark.parametrize("name", ["openvino_int8_weights", "onnxruntime_int8_weights"])
@pytest.mark.slow
def test_engines_with_int8_weights(name, engines_export_here):
    conforms([name], 1, 0, ["serves", "adds_or_removes_hooks", "serves", "edits_weights", "serves"])
    assert engines_export_here.answers
