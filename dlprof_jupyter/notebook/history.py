"""The kernel's recent profiles."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from dlprof_jupyter.base.errors import DlprofError

if TYPE_CHECKING:
    from dlprof_jupyter.api.profile import Profile

DEFAULT_SIZE = 20


@dataclass(eq=False)
class Entry:
    id: int
    profile: "Profile"
    prompt: int | None
    cell: str | None
    source: str | None = None
    """The code that `%%dlprof` ran, which the panel can optimize."""


class History:
    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self._size = DEFAULT_SIZE
        self._made = 0

    def add(self, profile: "Profile", prompt: int | None = None, cell: str | None = None) -> None:
        self._made += 1
        self.entries.append(Entry(self._made, profile, prompt, cell))
        del self.entries[: -self._size]

    def note_source(self, profile: "Profile", source: str) -> None:
        for entry in self.entries:
            if entry.profile is profile:
                entry.source = source

    def resize(self, size: int) -> None:
        """Holds from the next profile on. Lab saves a setting at each key: 50 comes after 5."""
        self._size = max(1, size)

    def get(self, entry_id: int) -> Entry:
        for entry in self.entries:
            if entry.id == entry_id:
                return entry
        raise DlprofError("That profile is no longer in the history.")

    def named(self, name: str) -> "Profile | None":
        return next((e.profile for e in reversed(self.entries) if e.profile.name == name), None)
