"""Settings that need a new process: which there are here, trying them, and how to adopt them."""

import math
import os
import shlex
import sys
import sysconfig
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path

from dlprof_jupyter.base.errors import TrialError
from dlprof_jupyter.base.progress import Deadline
from dlprof_jupyter.threads.report import ProcessFindings, ProcessOption
from dlprof_jupyter.trials.timing import Timer, in_turns, race, speedup_of

Start = Callable[[ProcessOption | None], AbstractContextManager[Timer]]
"""Starts warmed-up processes with that option, or with none."""

# Two processes with equal settings differ steadily by a few percent, through their memory layout.
_BETWEEN_PROCESSES = 1.03
_SCREENING_ROUNDS = 3
_LIBRARIES = {
    "tcmalloc": ("allocator", "libtcmalloc*.so*"),
    "jemalloc": ("allocator", "libjemalloc.so*"),
    "mimalloc": ("allocator", "libmimalloc.so*"),
    "Intel's OpenMP": ("runtime", "libiomp5.so*"),
    "LLVM's OpenMP": ("runtime", "libomp.so*"),
}


def options_here(
    torch_inter: Iterable[int], may_bind: bool, folders: Sequence[Path] | None = None
) -> list[ProcessOption]:
    """The likeliest to help come first, since the budget may not reach the last."""
    options = [
        ProcessOption(f"torch's inter-op pool of {count}", "inter", torch_inter=count)
        for count in torch_inter
    ]
    for name, (group, pattern) in _LIBRARIES.items() if sys.platform == "linux" else ():
        paths = (path for folder in folders or _library_folders() for path in folder.glob(pattern))
        # The loader splits its list at spaces and colons.
        usable = [str(p) for p in paths if "debug" not in p.name and not {" ", ":"} & set(str(p))]
        if usable and min(usable, key=len) not in os.environ.get("LD_PRELOAD", ""):
            options.append(ProcessOption(name, group, _preloading([min(usable, key=len)])))
    if may_bind and "OMP_PROC_BIND" not in os.environ:
        binding = {"OMP_PROC_BIND": "close", "OMP_PLACES": "cores"}
        options.append(ProcessOption("threads bound to cores", "binding", binding))
    return options + [
        ProcessOption(f"{policy} waiting", "waiting", {"OMP_WAIT_POLICY": policy})
        for policy in ("passive", "active")
        if os.environ.get("OMP_WAIT_POLICY", "").lower() != policy
    ]


def preloads_of(option: ProcessOption) -> list[str]:
    already = os.environ.get("LD_PRELOAD", "").replace(" ", ":").split(":")
    paths = option.environment.get("LD_PRELOAD", "").split(":")
    return [path for path in paths if path and path not in already]


def try_options(
    options: Sequence[ProcessOption], baseline: Timer, start: Start, deadline: Deadline
) -> ProcessFindings:
    """Screens each option, then sets the best of each group together against a new baseline."""
    ratios, longest = [], 0.0
    for option in options:
        began, ratio = deadline.used, math.nan
        # Confirming starts two more processes, and needs about as long as screening two options.
        if deadline.left > 3 * longest:
            try:
                with start(option) as timer:
                    pairs = [(baseline(), timer()) for _ in range(_SCREENING_ROUNDS)]
                ratio = speedup_of(pairs).ratio
            except TrialError:
                pass
        ratios.append(ratio)
        longest = max(longest, deadline.used - began)
    screened = [(option.name, ratio) for option, ratio in zip(options, ratios, strict=True)]
    helpful = sorted(
        (ratio, place) for place, ratio in enumerate(ratios) if ratio > _BETWEEN_PROCESSES
    )
    if not helpful or not deadline.left:
        return ProcessFindings(screened)
    best = _together(list({options[n].group: options[n] for _, n in helpful}.values()))
    try:
        with start(None) as plain, start(best) as changed:
            speedup = race(in_turns(plain, changed), deadline, precision=0.02)
    except TrialError:
        return ProcessFindings(screened)
    speedup = replace(
        speedup, low=speedup.low / _BETWEEN_PROCESSES, high=speedup.high * _BETWEEN_PROCESSES
    )
    return ProcessFindings(screened, best, speedup, code_for(best) if speedup.wins else [])


def code_for(option: ProcessOption) -> list[tuple[str, str]]:
    code = []
    if variables := option.environment.items():
        exports = (f"export {name}={shlex.quote(value)}" for name, value in variables)
        install = [sys.executable, "-m", "ipykernel", "install", "--user", "--name", "dlprof-tuned"]
        install += [word for name, value in variables for word in ("--env", name, value)]
        code.append(("In the shell, before starting Python or Jupyter:", "\n".join(exports)))
        code.append(("Or once, to add a kernel named dlprof-tuned:", shlex.join(install)))
    if option.torch_inter:
        line = f"import torch\ntorch.set_num_interop_threads({option.torch_inter})"
        code.append(("First thing in a new process:", line))
    return code


def _together(options: list[ProcessOption]) -> ProcessOption:
    environment = {name: value for one in options for name, value in one.environment.items()}
    if preloads := [path for one in options for path in preloads_of(one)]:
        environment |= _preloading(preloads)
    torch_inter = next((one.torch_inter for one in options if one.torch_inter), None)
    return ProcessOption(" and ".join(one.name for one in options), "", environment, torch_inter)


def _preloading(paths: list[str]) -> dict[str, str]:
    return {"LD_PRELOAD": ":".join(filter(None, [*paths, os.environ.get("LD_PRELOAD")]))}


def _library_folders() -> list[Path]:
    named = os.environ.get("LD_LIBRARY_PATH", "").split(":")
    system = f"/usr/lib/{sysconfig.get_config_var('MULTIARCH') or ''}"
    folders = [f"{sys.prefix}/lib", *named, "/usr/local/lib", system, "/usr/lib64"]
    return [Path(folder) for folder in folders if os.path.isabs(folder)]
