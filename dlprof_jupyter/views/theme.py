"""One look for every chart, in Okabe and Ito's colour-blind-safe colours."""

from collections.abc import Iterable
from typing import NamedTuple

PHASE_COLOURS = {
    "data": "#E69F00",
    "forward": "#0072B2",
    "loss": "#CC79A7",
    "backward": "#D55E00",
    "optimizer": "#009E73",
    "other": "#8C8C8C",
}
ACCENT, HIGHLIGHT = "#56B4E9", "#F0E442"
FONT, FONT_PIXELS = "system-ui, sans-serif", 12


class Ink(NamedTuple):
    text: str
    muted: str
    rule: str


def ink(dark: bool) -> Ink:
    return Ink("#E8E8E8", "#B0B0B0", "#484848") if dark else Ink("#212121", "#616161", "#E0E0E0")


def colour_of(phase: object) -> str:
    """Directions such as `backward_data` take the colour of their phase."""
    return PHASE_COLOURS.get(str(phase).partition("_")[0], PHASE_COLOURS["other"])


def legend_of(phases: Iterable[object]) -> list[tuple[str, str]]:
    present = {colour_of(phase) for phase in phases}
    return [(phase, colour) for phase, colour in PHASE_COLOURS.items() if colour in present]
