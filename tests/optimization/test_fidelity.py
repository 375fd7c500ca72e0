import math

import numpy as np
import pytest

from dlprof_jupyter.optimization.fidelity import fidelity_of


def judged(name, axes, ours, theirs):
    sides = ({(name, axes): [np.float32(one)]} for one in (ours, theirs))
    return fidelity_of(*sides)


def test_labels_decide_once_there_are_enough_of_them():
    logits = np.tile([5.0, 0.0, 4.9], (200, 1))
    other = logits.copy()
    other[:6, 2] = 5.1
    assert judged("logits", 2, logits, other) == (("labels flipped", 0.03, 0.01), True)
    assert judged("logits", 2, logits, logits * 1.1) == (("labels flipped", 0, 0.01), True)
    assert not judged("logits", 2, logits[:5], logits[:5] * 1.1).is_conclusive


def test_outputs_that_shrink_fail_although_no_label_flips():
    logits = np.tile([5.0, 0.0], (200, 1))
    loss, is_conclusive = judged("logits", 2, logits, logits / 2)
    assert is_conclusive and (loss.measure, loss.lost) == ("difference", pytest.approx(0.5))


def test_tokens_go_by_perplexity_whatever_the_offset():
    even = np.zeros((4, 1000))
    assert judged("logits", 3, even, even + 7).loss.lost == pytest.approx(0, abs=1e-6)
    skewed = np.log(np.tile([1.0, 3.0], (4, 500)))
    loss, _ = judged("logits", 3, even, skewed)
    assert loss[:2] == ("rise in perplexity", pytest.approx(2 / math.sqrt(3) - 1, rel=1e-4))


def test_vectors_go_by_their_cosine():
    turned = [[math.cos(0.1), math.sin(0.1)]]
    loss, _ = judged("last_hidden_state", 3, [[1, 0]], turned)
    assert loss[:2] == ("fall in cosine", pytest.approx(1 - math.cos(0.1), rel=1e-3))


@pytest.mark.parametrize(("name", "axes"), [("logits", 3), ("logits", 2), ("embeds", 2)])
def test_nan_fails(name, axes):
    loss, is_conclusive = judged(name, axes, np.ones((1, 1000)), np.full((1, 1000), np.nan))
    assert is_conclusive and loss.excess > 1


def test_an_unknown_output_is_left_to_the_usual_tolerance():
    assert not judged("boxes", 3, [[1, 2]], [[1, 2.1]]).is_conclusive
