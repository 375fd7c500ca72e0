"""The Memory view: tensor memory over time, and who held it at the peak."""

from collections.abc import Iterator

from dlprof_jupyter.base.units import count, percent, scaled
from dlprof_jupyter.profiles.profile import ProfileData
from dlprof_jupyter.views.blocks import Block, Chart, Columns, Text, ViewOptions, table_of
from dlprof_jupyter.views.charts import area_chart

_MOST_ROWS = 500


def memory(profile: ProfileData, options: ViewOptions) -> Iterator[Block]:
    peak = profile.stats.peak_bytes

    def size(value: float) -> str:
        return scaled(value, "B")

    level = (
        f"{size(peak or 0)} or more"
        if profile.stats.peak_sampled or profile.stats.sampled
        else size(peak or 0)
    )
    yield Text(
        f"Tensors on {profile.stats.peak_device} peak at {level} above the start.",
        "verdict",
    )
    yield memory_chart(profile, options)
    columns: Columns = {
        "Allocated by": None,
        "At peak": size,
        "Share": lambda held: percent(held, peak),
        "Allocated": size,
        "Allocations": count,
        "Phase": None,
    }
    values = [
        "op",
        "module",
        "at_peak_bytes",
        "at_peak_bytes",
        "allocated_bytes",
        "allocations",
        "phase",
    ]
    table = profile.memory.head(_MOST_ROWS)[values].itertuples(index=False, name=None)
    rows = [(holder_name(op, module), *rest) for op, module, *rest in table]
    cut = f" The largest {_MOST_ROWS} are shown." if len(profile.memory) > _MOST_ROWS else ""
    yield table_of("Who allocated it", f"{_basis(profile)}{cut}", columns, rows)


def memory_chart(profile: ProfileData, options: ViewOptions) -> Chart:
    curve = profile.memory_curve
    divisor, unit = (1e6, "MB") if curve["bytes"].max() >= 1e6 else (1e3, "kB")
    levels = [(0.0, 0.0), *zip(curve["time_ms"], curve["bytes"] / divisor, strict=True)]
    plot = area_chart(levels, ("Time (ms)", f"Tensors ({unit})"), options.dark)
    return Chart("Memory over time", _basis(profile), plot, full_width=True)


def _basis(profile: ProfileData) -> str:
    if profile.stats.peak_sampled or profile.stats.sampled:
        return "Sampled in part, so a brief peak may be missing."
    return "Measured."


def holder_name(op: object, module: object) -> str:
    name = op if isinstance(op, str) else "(no operator)"
    return f"{name} in {module}" if isinstance(module, str) else name
