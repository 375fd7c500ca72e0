"""What is known of an export, as plain data."""

from enum import StrEnum

import msgspec

from dlprof_jupyter.optimization.engines.sizes import SizeRules

ONNX_FILE = "model.onnx"
STATIC_FILE = "static_cache.onnx"
FILLED, PLACES = "static.filled", "static.places"
"""Its last inputs: how many rows of the cache are in use, and where the new ones go."""
FAULTS = "faults"
"""The last output of every export. Unless it is zero, torch might have given something else."""


class Precision(StrEnum):
    FULL = "full"
    BF16 = "bf16"
    INT8 = "int8"
    INT8_WEIGHTS = "int8_weights"
    INT4 = "int4"


class Interface(msgspec.Struct, frozen=True):
    call: str
    """The digest of the form of call that it serves."""
    outcome: str
    inputs: list[str]
    input_ranks: list[int]
    outputs: list[str]
    output_types: list[str]
    counters: list[int]
    """The last inputs have these of the call's numbers as their lengths."""
    sizes: SizeRules
    counts_from_the_start: bool
    """Otherwise cutting the ends off rows could change what remains."""
    narrow_type: str | None
    """That of the model's weights, if they have 16 bits."""
    growing: list[tuple[int, int]] = []
    """The inputs that the static graph fills in place, each with its output."""


class Padding(msgspec.Struct, frozen=True):
    mask: int
    """Its place among the inputs."""
    sequences: list[int]
    """The inputs whose second axis is the mask's."""


class Program(msgspec.Struct, frozen=True):
    """One form of call of one module, ready for one engine."""

    path: str
    """Of the module, from the one whose call was exported."""
    state: str
    """The digest of the module's weights, settings and code."""
    interface: Interface
    folder: str
    fixed: list[tuple[int, ...]] = []
    """Values of the symbols for which the engine is faster when it knows them beforehand."""
    narrowed_by: str = ""
    """Why it does not take all sizes, if so."""
    padding: Padding | None = None
    """Set if the masked ends of rows have no effect on any output."""


class Export(msgspec.Struct, frozen=True):
    """One form of call of a module: in one program, or in some for the largest parts of it."""

    path: str
    label: str
    programs: list[Program]
    refusals: dict[str, str]
    """Why a module is not among the programs, by its path."""
