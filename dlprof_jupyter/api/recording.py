"""`dl.record`."""

from dlprof_jupyter.api.observers import observers
from dlprof_jupyter.api.profile import Profile
from dlprof_jupyter.base.errors import ArgumentError
from dlprof_jupyter.capture.recording import Recording
from dlprof_jupyter.profiles.profile import ProfileData


def record(name: str | None = None, full: bool = False, memory: bool = False) -> Recording[Profile]:
    """Profile a block: `with dl.record() as r: ...`, then read `r.profile`.

    A long block is sampled unless `full` is set. `memory` adds the peak and who allocated it.
    """
    if name is not None and not isinstance(name, str):
        raise ArgumentError(f"name must be text, not {type(name).__name__}.")
    printable = (name or "profile").encode(errors="replace").decode()
    return Recording(printable, bool(full), bool(memory), _delivered)


def _delivered(data: ProfileData) -> Profile:
    profile = Profile._from(data)
    for observer in observers:
        observer(profile, True)
    return profile
