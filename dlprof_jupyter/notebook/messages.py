"""What the panel may ask of the kernel. `src/protocol.ts` is the other half."""

from typing import Literal

from msgspec import Struct

PROTOCOL = 4
TARGET = "dlprof-jupyter"


def _tag(class_name: str) -> str:
    return class_name.removesuffix("Request").lower()


class _Request(Struct, tag_field="type", tag=_tag, kw_only=True):
    id: int


class WatchRequest(_Request):
    """Asks for the state. While `visible`, each new profile's overview is sent unasked."""

    visible: bool
    dark: bool
    history_size: int


class BokehRequest(_Request):
    known_version: str | None


class ViewRequest(_Request):
    profile: int
    view: str
    dark: bool
    choice: int | None = None


class ReportRequest(_Request):
    kind: str
    dark: bool
    choice: int | None = None


class ActRequest(_Request):
    """An `Action` block was pressed."""

    profile: int | None
    action: str
    """`project`, `optimize`, `apply`, `undo`, or `try` and a remedy."""


class CompareRequest(_Request):
    a: int
    b: int
    dark: bool


class ExportRequest(_Request):
    profile: int
    format: Literal["profile", "html", "csv", "chrome", "benchdnn"]


class RenameRequest(_Request):
    profile: int
    name: str


class OpenRequest(_Request):
    path: str


class ThreadsRequest(_Request):
    intra: int | None = None
    inter: int | None = None
    reset: bool = False


class ArmRequest(_Request):
    """Whether the next run of this cell is to be profiled."""

    cell: str
    armed: bool


class TuneRequest(_Request):
    """Does what `%%dltune` would with this code."""

    source: str


Request = (
    WatchRequest
    | BokehRequest
    | ViewRequest
    | ReportRequest
    | ActRequest
    | CompareRequest
    | ExportRequest
    | RenameRequest
    | OpenRequest
    | ThreadsRequest
    | ArmRequest
    | TuneRequest
)
