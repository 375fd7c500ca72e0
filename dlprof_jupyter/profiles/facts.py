"""A profile's single figures, and where it was taken. Unknown values are None."""

import msgspec


class Stats(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Figures about the whole run. The reference page describes each one."""

    sampled: bool = False
    coverage: float | None = None
    recorded_share: float | None = None
    slowdown: float | None = None
    slowdown_measured: bool = False
    paused_ms: float | None = None
    step_p50_ms: float | None = None
    step_p95_ms: float | None = None
    step_p99_ms: float | None = None
    cpu_ms: float | None = None
    page_faults: int | None = None
    compile_ms: float | None = None
    onednn_ms: float | None = None
    mkl_ms: float | None = None
    create_ms: float | None = None
    cache_misses: int | None = None
    device_busy_ms: float | None = None
    peak_bytes: int | None = None
    peak_device: str | None = None
    slowest_rank: int | None = None


class Environment(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The machine, the versions and the thread settings."""

    cpu: str | None = None
    isa: str | None = None
    system: str | None = None
    logical_cores: int | None = None
    physical_cores: int | None = None
    usable_cores: int | None = None
    device: str | None = None
    python: str | None = None
    torch: str | None = None
    onednn: str | None = None
    mkl: str | None = None
    intra_threads: int | None = None
    inter_threads: int | None = None
    world_size: int | None = None
    backend: str | None = None
    variables: dict[str, str] = {}


class Damage(msgspec.Struct, frozen=True):
    """Lines of one log that look like timed calls but could not be read."""

    file: str
    count: int
    lines: list[int]
