"""What the panel may ask of the kernel. `src/protocol.ts` is the other half."""

from typing import Literal

from msgspec import Struct

PROTOCOL = 2
TARGET = "dlprof-jupyter"


class _Request(Struct, tag_field="type", tag=str.lower, kw_only=True):
    id: int


class Watch(_Request):
    """Asks for the state. While `visible`, each new profile's overview is sent unasked."""

    visible: bool
    dark: bool
    history_size: int


class Bokeh(_Request):
    known_version: str | None


class View(_Request):
    profile: int
    view: str
    dark: bool
    choice: int | None = None


class Report(_Request):
    kind: str
    dark: bool
    choice: int | None = None


class Act(_Request):
    """An `Action` block was pressed."""

    profile: int
    action: Literal["project"]


class Compare(_Request):
    a: int
    b: int
    dark: bool


class Export(_Request):
    profile: int
    format: Literal["profile", "html", "csv", "chrome", "benchdnn"]


class Rename(_Request):
    profile: int
    name: str


class Open(_Request):
    path: str


class Threads(_Request):
    intra: int | None = None
    inter: int | None = None
    reset: bool = False


class Arm(_Request):
    """Whether the next run of this cell is to be under that magic."""

    cell: str
    armed: bool
    magic: Literal["dlprof", "dltune"] = "dlprof"


Request = Watch | Bokeh | View | Report | Act | Compare | Export | Rename | Open | Threads | Arm
