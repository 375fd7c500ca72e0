"""A profile's single figures, and where it was taken. Unknown values are None."""

from typing import Literal

import msgspec


class Usage(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What the operating system and the processor counted during the run."""

    system_ms: float | None = None
    queued_ms: float | None = None
    """How long the recording thread was ready to run and had no core."""
    throttled_ms: float | None = None
    """Added up over cores, for the whole cgroup."""
    voluntary_switches: int | None = None
    involuntary_switches: int | None = None
    worker_cpu_ms: float | None = None
    step_page_faults: float | None = None
    """In a typical step after the first two, as is `step_system_ms`."""
    step_system_ms: float | None = None
    instructions: int | None = None
    cycles: int | None = None
    last_level_misses: int | None = None
    no_counters: str | None = None
    """Why the three hardware counts are unknown."""


class Layer(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A module that was called, with the parameter elements that no called submodule holds."""

    path: str
    trainable: int = 0
    frozen: int = 0
    optimized: int = 0
    """How many of the trainable elements belong to an optimizer that stepped."""
    with_grad: bool = False
    """Whether autograd was on at its first call."""
    role: str | None = None
    """`frozen_norm` (not torch's own), `eval_norm`, `dense_embedding` or `sparse_embedding`."""


class Mode(msgspec.Struct, frozen=True):
    """One way in which an outermost module was called."""

    path: str
    training: bool
    with_grad: bool


class Optimizer(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    type: str
    package: str
    variable: str | None = None
    expression: str | None = None
    """Python that reaches it from a cell after the run. `variable` may be a function's own."""
    strays: int = 0
    """How many of its tensors belong to no module that was called."""


class Loader(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """DataLoaders with like settings."""

    dataset: str
    workers: int = 0
    persistent: bool = False
    batches: bool = True
    """Whether it collates items, rather than passing on what the dataset gives."""
    own_collate: bool = False
    variable: str | None = None
    expressions: tuple[str, ...] = ()
    """Python that reaches each of them from a cell after the run."""
    starts: int = 1


class Setup(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How the models, optimizers and loaders were set up when they were first seen."""

    layers: list[Layer] = []
    """In the order of their first calls."""
    models: dict[str, str] = {}
    """By path, Python that reaches an outermost module from a cell after the run."""
    modes: list[Mode] = []
    optimizers: list[Optimizer] = []
    loaders: list[Loader] = []
    data_samples: dict[str, int] = {}
    """Stack samples taken while a batch was fetched, by what the code was doing."""
    data_transforms: dict[str, int] = {}
    """Those of them that fell in a transform, by its name."""
    data_hotspot: str | None = None
    worker_samples: dict[str, int] = {}
    """This and the next two are the same from inside forked workers."""
    worker_transforms: dict[str, int] = {}
    worker_hotspot: str | None = None
    onednn_enabled: bool | None = None


class Feed(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The batches of tokens that one outermost module got, with or without autograd."""

    path: str
    with_grad: bool = False
    batches: int
    batch_size: int
    tokens: int
    computed: int
    """With the padding."""
    when_trimmed: int
    """What would be computed if each batch were padded only to its longest text."""
    when_sorted: int
    framework: str | None = None
    """`pipeline`, `trainer` or `sentence_transformer`."""
    caller_type: str | None = None
    caller: str | None = None
    """Python that reaches that framework's object from a cell after the run."""


class Generation(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Text that was made a token at a time. The cost of recording is taken off its times."""

    path: str
    calls: int
    rows: int = 1
    prompt_tokens: int = 0
    decoded_tokens: int
    """Those after each text's first."""
    recomputed_tokens: int = 0
    prefill_ms: float
    decode_ms: float
    first_token_ms: float | None = None
    step_ms: float | None = None
    tokens_per_s: float | None = None
    weight_type: str | None = None
    read_bytes_per_s: float | None = None
    """How fast the model's own weights can be read."""
    weights_per_s: dict[str, float] = {}
    """By type, how fast a product of `rows` rows goes through its weights."""


class Stats(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Figures about the whole run. The reference page describes each one."""

    sampled: bool = False
    coverage: float | None = None
    recorded_share: float | None = None
    slowdown: float | None = None
    slowdown_measured: bool = False
    paused_ms: float | None = None
    waited_ms: float | None = None
    step_p50_ms: float | None = None
    step_p95_ms: float | None = None
    step_p99_ms: float | None = None
    samples_per_s: float | None = None
    tokens_per_s: float | None = None
    first_token_ms: float | None = None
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
    peak_sampled: bool = False
    lines_skewed: bool = False
    slowest_rank: int | None = None
    origin_ns: int | None = None
    usage: Usage | None = None
    setup: Setup | None = None
    feeds: list[Feed] = []
    generation: Generation | None = None


class Environment(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The machine, the versions and the thread settings."""

    cpu: str | None = None
    isa: str | None = None
    system: str | None = None
    logical_cores: int | None = None
    physical_cores: int | None = None
    usable_cores: int | None = None
    fast_cores: int | None = None
    """The usable ones that are no efficiency cores."""
    sockets: int | None = None
    """How many the affinity mask spans."""
    socket_cores: int | None = None
    cpu_flags: str | None = None
    """Those that bear on low precision and vector width, with spaces between."""
    device: str | None = None
    python: str | None = None
    torch: str | None = None
    onednn: str | None = None
    mkl: str | None = None
    intra_threads: int | None = None
    inter_threads: int | None = None
    world_size: int | None = None
    backend: str | None = None
    allocator: Literal["glibc", "other"] | None = None
    """Where the memory of tensors comes from."""
    variables: dict[str, str] = {}


class Damage(msgspec.Struct, frozen=True):
    """Lines of one log that look like timed calls but could not be read."""

    file: str
    count: int
    lines: list[int]
