"""The code of findings about loaders. Only slicing keeps the batches, so only that runs."""

import re

from dlprof_jupyter.analysis.findings.prepared_profile import PreparedProfile
from dlprof_jupyter.analysis.findings.snippets import by_hand, checked, comment
from dlprof_jupyter.profiles.facts import Loader

_STREAM = "IterableDataset"
_MOST_LISTED = 8
OTHER_DRAWS = "Random augmentation then draws other numbers."
KEPT_WORKERS = (
    "A seeded run shuffles differently after its first pass, and workers that persist do not see "
    "later changes to the dataset."
)
# The loader stays the same object with the same attributes, so nothing that holds it can tell.
_SLICING = '''\
import torch


class SlicedTensors(torch.utils.data.TensorDataset):
    def __getitem__(self, rows):
        return [tensor[torch.as_tensor(rows)].contiguous() for tensor in self.tensors]


class SlicingLoader(torch.utils.data.DataLoader):
    """Gives the same batches, but indexes the tensors once a batch instead of once an item."""

    def __iter__(self):
        data = torch.utils.data
        plain = self.collate_fn is data.default_collate and self.batch_sampler is not None
        if not plain or self.num_workers or type(self.dataset) is not data.TensorDataset:
            return super().__iter__()
        tensors = self.dataset.tensors
        if any(t.layout != torch.strided or t.dim() > 3 and not t.is_contiguous() for t in tensors):
            return super().__iter__()
        kept = {"generator": self.generator, "pin_memory": self.pin_memory}
        return iter(
            data.DataLoader(SlicedTensors(*tensors), None, sampler=self.batch_sampler, **kept)
        )

'''
_SWITCH = """\
if type({0}) is torch.utils.data.DataLoader or type({0}).__name__ == "SlicingLoader":
    {0}.__class__ = SlicingLoader"""
_CACHE = """\
import torch

class CachedItems(torch.utils.data.Dataset):
    def __init__(self, dataset):
        self.dataset, self.items = dataset, {}

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        if index not in self.items:
            self.items[index] = self.dataset[index]
        return self.items[index]"""


def faster(
    run: PreparedProfile, loaders: list[Loader], workers: int | None, threads: int | None
) -> str:
    """The wait is not known for each loader, so each gets its code."""
    sliced = [one for one in loaders if _can_be_sliced(one)]
    streams = [one for one in loaders if one.dataset == _STREAM]
    others = [one for one in loaders if one not in sliced]
    parts = [_slicing(sliced)] if sliced else []
    if others and workers:
        parts.append(_with_workers(run, others, workers, threads))
    elif others:
        if streams:
            parts.append(
                by_hand(
                    f"Loop over a list of the batches of {_listed(streams)}, made once, if the "
                    "stream ends and fits in memory. Every pass then has the same batches in the "
                    "same order, so shuffle and augment them afterwards."
                )
            )
        if indexed := [one for one in others if one not in streams]:
            advice = (
                f"Make {_listed(indexed)} from CachedItems(dataset), which keeps each item in "
                "memory after its first use. Random augmentation inside the dataset is then drawn "
                "only once, so move it after the loader."
            )
            parts.append(by_hand(advice, _CACHE))
    return "\n\n".join(parts)


def with_options(loaders: list[Loader], options: str, changes: str) -> str:
    return by_hand(f"Pass {options} where you make {_listed(loaders)}. {changes}")


def _with_workers(
    run: PreparedProfile, loaders: list[Loader], workers: int, threads: int | None
) -> str:
    options = f"num_workers={workers}, persistent_workers=True"
    if not all(one.workers for one in loaders) and _must_ask_for_fork(run):
        options += ', multiprocessing_context="fork"'
    changes = f"{OTHER_DRAWS} {KEPT_WORKERS}"
    if any(one.dataset == _STREAM for one in loaders):
        changes += (
            " Each worker repeats the whole of a stream, unless that yields only its share: see "
            "torch.utils.data.get_worker_info()."
        )
    if threads:
        changes += f" Leave the workers their cores with torch.set_num_threads({threads})."
    return with_options(loaders, options, changes)


def _can_be_sliced(loader: Loader) -> bool:
    is_plain = loader.batches and not loader.workers and not loader.own_collate
    return loader.dataset == "TensorDataset" and is_plain


def _slicing(loaders: list[Loader]) -> str:
    lines = [_SWITCH.format(name) for name in _names(loaders)]
    if not all(_names([one]) for one in loaders):
        lines.append(comment("Use SlicingLoader in place of DataLoader where yours is made."))
    return "\n".join([_SLICING, *lines])


def _must_ask_for_fork(run: PreparedProfile) -> bool:
    """From Python 3.14, workers start afresh, and cannot find a class defined in a notebook."""
    version = tuple(map(int, re.findall(r"\d+", run.machine.python or "")))
    return version >= (3, 14) and (run.machine.system or "").startswith("Linux")


def _names(loaders: list[Loader]) -> list[str]:
    names = (checked(expression) for one in loaders for expression in one.expressions)
    return list(dict.fromkeys(filter(None, names)))[:_MOST_LISTED]


def _listed(loaders: list[Loader]) -> str:
    """For prose, where a function's own variable will do."""
    names = (_names([one]) or [checked(one.variable) or ""] for one in loaders[:_MOST_LISTED])
    unnamed = "the DataLoader (a framework that makes it has options of its own)"
    words = (f"`{name}`" if name else unnamed for some in names for name in some)
    return " and ".join(dict.fromkeys(words))
