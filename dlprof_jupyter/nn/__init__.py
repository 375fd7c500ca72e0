"""Stand-ins for a loss, an optimizer and a layer that are slow on CPUs as usually written."""

from dlprof_jupyter.nn.focal_loss import sigmoid_focal_loss
from dlprof_jupyter.nn.frozen_norm import FrozenBatchNorm2d
from dlprof_jupyter.nn.lamb import Lamb

__all__ = ["FrozenBatchNorm2d", "Lamb", "sigmoid_focal_loss"]
