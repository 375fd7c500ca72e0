"""Tells what fetching a batch consists of, by looking at the stack now and then."""

import linecache
import re
import sys
import threading
from collections import Counter
from pathlib import PurePath
from types import FrameType
from typing import NamedTuple

from dlprof_jupyter.capture.module_paths import is_library

IN_PROCESS_FETCH = "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__"

_INTERVAL_SECONDS = 0.003
_ENOUGH_SAMPLES = 300
# Looking stops once this many looks have found that little of the time goes into fetching.
_FAIR_TRIAL, _LITTLE = 200, 0.05
# A look needs the interpreter lock. At Python's usual 5 ms, it would mostly get it when the
# fetching thread next reads a file, and everything would seem to be reading.
_SWITCH_SECONDS = 0.0002
# Tried in this order on a frame's module, function and line of source.
_SIGNS = {
    "reading": r"(?<![a-z])(read|readinto|readlines?|recv\w*|seek|urlopen|fromfile|(np|numpy|torch)"
    r"\.load)\(|(?<![\w.])open\(|read_(bytes|text|file)\b|^(socket|ssl|http|h5py|fsspec|lmdb)\b",
    "decoding": r"decod|decompress|imread|read_(image|csv)|\.loads\(|ImagePlugin|^PIL\.ImageFile"
    r"|Image\.open|^(json|pickle|gzip|soundfile|av)\b",
    "transforms": r"(?i:transform(?!ers)|augment|tokeniz|preprocess|resize|crop|flip|normali[sz]e)"
    r"|interpolate|^(PIL|albumentations|kornia|skimage)\b",
}


class _Place(NamedTuple):
    module: str
    function: str
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.module} {self.function} {linecache.getline(self.file, self.line).strip()}"


class DataStacks:
    """Starts with the first batch that is made in this process, and stops when it knows enough."""

    def __init__(self) -> None:
        self._stacks: Counter[tuple[_Place, ...]] = Counter()
        self._stopped = threading.Event()
        self._thread: threading.Thread | None = None
        self._switching: tuple[float, float] | None = None

    def start(self) -> None:
        if self._thread is None and not self._stopped.is_set():
            self._thread = threading.Thread(
                target=self._watch, args=[threading.get_ident()], name="dlprof-data", daemon=True
            )
            self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        if self._thread is not None and self._thread.is_alive():
            self._thread.join()

    def drop_in_child(self) -> None:
        self._restore_switching()

    def by_activity(self) -> dict[str, int]:
        totals: Counter[str] = Counter()
        for stack, samples in self._stacks.items():
            totals[_activity(stack)] += samples
        return dict(totals.most_common())

    def hotspot(self) -> str | None:
        """The line seen most often, outside installed packages where the stack has one."""
        lines: Counter[_Place] = Counter()
        for stack, samples in self._stacks.items():
            own = (place for place in stack if not is_library(place.module))
            lines[next(own, stack[0])] += samples
        if not lines:
            return None
        ((place, _),) = lines.most_common(1)
        name = PurePath(place.file).name
        # IPython names a cell's file by a number that means nothing to the user.
        is_cell = re.fullmatch(r"\d+\.py|<ipython-input.*", name)
        where = f"line {place.line} of its cell" if is_cell else f"{name}, line {place.line}"
        text = f"{place.function} ({where})"
        return text.encode(errors="replace").decode()

    def _watch(self, fetcher: int) -> None:
        usual = sys.getswitchinterval()
        sys.setswitchinterval(min(usual, _SWITCH_SECONDS))
        self._switching = usual, sys.getswitchinterval()
        looks = samples = 0
        try:
            while samples < _ENOUGH_SAMPLES and (looks < _FAIR_TRIAL or samples > _LITTLE * looks):
                if self._stopped.wait(_INTERVAL_SECONDS):
                    return
                looks += 1
                if stack := _inside_fetch(sys._current_frames().get(fetcher)):
                    self._stacks[stack] += 1
                    samples += 1
        finally:
            self._restore_switching()

    def _restore_switching(self) -> None:
        if self._switching and sys.getswitchinterval() == self._switching[1]:
            # Python keeps whole microseconds, and rounds down.
            sys.setswitchinterval(self._switching[0] + 1e-7)
        self._switching = None


def _inside_fetch(frame: FrameType | None) -> tuple[_Place, ...]:
    """Innermost first. Empty outside a fetch, and while the profiler has paused the run."""
    stack = []
    while frame is not None:
        code, module = frame.f_code, str(frame.f_globals.get("__name__"))
        if module.startswith("dlprof_jupyter.") and code.co_name != "wrapper":
            break
        stack.append(_Place(module, code.co_name, code.co_filename, frame.f_lineno or 0))
        if code.co_name == "_next_data" and module == "torch.utils.data.dataloader":
            return tuple(stack)
        frame = frame.f_back
    return ()


def _activity(stack: tuple[_Place, ...]) -> str:
    """The innermost frame that gives a sign decides."""
    texts = [str(place) for place in stack]
    collating = any("collate" in text for text in texts)
    for text in texts:
        for activity, sign in _SIGNS.items():
            if re.search(sign, text):
                return activity
    return "collating" if collating else "other"
