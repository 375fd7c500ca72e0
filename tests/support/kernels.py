"""The tuned kernels, with one way forced."""

from contextlib import contextmanager

import dlprof_jupyter as dl
from dlprof_jupyter.native.loading import library

# It is one of our own kernels among the ways of a product, and among those of any other operator.
OURS = 3


@contextmanager
def tuned(way=-1):
    undo = dl.apply_remedies(tuned_kernels=True)
    library("kernels").operators.force_way(way)
    try:
        yield
    finally:
        library("kernels").operators.force_way(-1)
        undo()
