"""Tells what fetching a batch consists of, from the stacks that were seen meanwhile."""

import re
from collections import Counter
from itertools import pairwise
from typing import NamedTuple

from dlprof_jupyter.capture.stacks import Place, Stack, position, storable, without_profiler

_MOST_STACKS, _MOST_TRANSFORMS = 5000, 8
_FETCHES = re.compile(r"_(Map|Iterable)DatasetFetcher\.fetch|_SingleProcess\w+\._next_data")
_CONTAINERS = re.compile(r"Compose|Sequential|Lambda|OneOf|Random(Apply|Choice|Order)")
_TRANSFORM_PACKAGES = ("torchvision", "torchaudio", "albumentations", "kornia", "timm", "monai")
# Tried in this order on a frame's module, function and line of source.
_SIGNS = {
    "reading": r"(?<![a-z])(read|readinto|readlines?|recv\w*|seek|urlopen|fromfile|(np|numpy|torch)"
    r"\.load)\(|(?<![\w.])open\(|read_(bytes|text|file)\b|^(socket|ssl|http|h5py|fsspec|lmdb)\b",
    "decoding": r"decod|decompress|imread|read_(image|csv)|\.loads\(|ImagePlugin|^PIL\.ImageFile"
    r"|Image\.open|^(json|pickle|gzip|soundfile|av)\b",
    "transforms": r"(?i:transform(?!ers)|augment|tokeniz|preprocess|resize|crop|flip|normali[sz]e)"
    r"|interpolate|^(PIL|albumentations|kornia|skimage)\b",
}


class Split(NamedTuple):
    """Samples by activity and by transform, in proportion to their time."""

    activities: dict[str, int]
    transforms: dict[str, int]
    hotspot: str | None


class DataStacks:
    def __init__(self) -> None:
        self._ns: Counter[Stack] = Counter()
        self._samples = 0

    def add(self, fetch: Stack, ns: int) -> None:
        """`fetch` comes from `inside_fetch`."""
        if fetch and len(self._ns) < _MOST_STACKS:
            self._ns[fetch] += ns
            self._samples += 1

    def split(self) -> Split:
        activities: Counter[str] = Counter()
        transforms: Counter[str] = Counter()
        lines: Counter[str] = Counter()
        for stack, ns in self._ns.items():
            activities[_activity(stack)] += ns
            if name := _transform(stack):
                transforms[name] += ns
            place = next((place for place in stack if place.is_own), stack[0])
            lines[f"{storable(_short_name(place))} ({position(place)})"] += ns
        return Split(
            self._as_samples(activities, None),
            self._as_samples(transforms, _MOST_TRANSFORMS),
            max(lines, key=lines.__getitem__, default=None),
        )

    def _as_samples(self, times: Counter[str], most: int | None) -> dict[str, int]:
        per_ns = self._samples / (self._ns.total() or 1)
        counts = ((name, round(ns * per_ns)) for name, ns in times.most_common(most))
        return {name: count for name, count in counts if count}


def inside_fetch(stack: Stack) -> Stack:
    """The part that makes a batch. Empty while waiting for a worker, or in a worker for work."""
    for depth in reversed(range(len(stack))):
        place = stack[depth]
        if place.module.startswith("torch.utils.data") and _FETCHES.fullmatch(place.function):
            return without_profiler(stack[: depth + 1])
    return ()


def _short_name(place: Place) -> str:
    return place.function.rpartition("<locals>.")[2]


def _activity(stack: Stack) -> str:
    """The innermost frame that gives a sign decides."""
    texts = [f"{one.module} {one.function.rpartition('.')[2]} {one.code}" for one in stack]
    for text in texts:
        for activity, sign in _SIGNS.items():
            if re.search(sign, text):
                return activity
    return "collating" if _collates(stack) else "transforms" if _transform(stack) else "other"


def _collates(stack: Stack) -> bool:
    return any("collate" in f"{_short_name(place)} {place.code}" for place in stack)


def _transform(stack: Stack) -> str | None:
    """The outermost callable object that a dataset uses, or a function in a list of transforms."""
    if _collates(stack):
        return None
    places = [one for one in reversed(stack) if not one.function.startswith("Module._")]
    for caller, place in pairwise(places):
        name = _short_name(place)
        owner, _, method = name.rpartition(".")
        if _CONTAINERS.search(owner) or not (place.is_own or place.package in _TRANSFORM_PACKAGES):
            continue
        if method in ("__call__", "forward"):
            return storable(owner or name)
        if _CONTAINERS.search(_short_name(caller)) or re.search(r"transforms?\(", caller.code):
            return storable(name)
    return None
