"""The Generation view: prefill beside decoding, and decoding against memory bandwidth."""

from collections.abc import Iterator

import pandas as pd

from dlprof_jupyter.analysis.generation import (
    STAGES,
    bandwidth_bound,
    decoding_products,
    typical_events,
)
from dlprof_jupyter.analysis.plausibility import share_of
from dlprof_jupyter.base.units import count, counted, duration, is_known, percent, rate, scaled
from dlprof_jupyter.profiles.facts import Generation
from dlprof_jupyter.profiles.profile import ProfileData
from dlprof_jupyter.views.blocks import (
    Block,
    Chart,
    Columns,
    Figure,
    Figures,
    Table,
    Text,
    ViewOptions,
    table_of,
)
from dlprof_jupyter.views.charts import Bar, bar_chart
from dlprof_jupyter.views.theme import ACCENT, HIGHLIGHT, ink

_ROWS = 10


def generation(profile: ProfileData, options: ViewOptions) -> Iterator[Block]:
    if (found := profile.stats.generation) is None:
        return
    yield Text(f"{stages_in_words(found, profile.wall_ms)}.", "verdict")
    yield Figures("", list(generation_figures(profile)))
    parts = (("Prefill", found.prefill_ms, HIGHLIGHT), ("Decoding", found.decode_ms, ACCENT))
    yield _bars("Time in each stage", "Without the cost of recording.", parts, options)
    if found.step_ms and is_known(share_of(bound := bandwidth_bound(profile), found.step_ms)):
        parts = (("Now", found.step_ms, ACCENT), ("Reading", bound, ink(options.dark).muted))
        caption = "Each step reads the weights once. Only smaller weights can beat that time."
        yield _bars("One step of decoding", caption, parts, options)
    yield from stages_by_operator(profile)
    yield from stages_by_layer(profile)
    if found.weights_per_s:
        columns: Columns = {"Type": None, "Billion weights a second": rate}
        rows = ((name, speed / 1e9) for name, speed in found.weights_per_s.items())
        caption = f"Timed after the run. The model's weights are {found.weight_type}."
        yield table_of("Products in decoding, by type", caption, columns, rows)


def stages_in_words(found: Generation, wall_ms: float) -> str:
    decoding, prefill = duration(found.decode_ms or None), duration(found.prefill_ms or None)
    tokens = counted(found.decoded_tokens, "token")
    return f"Of {duration(wall_ms)}, prefill takes {prefill} and decoding {tokens} {decoding}"


def generation_figures(profile: ProfileData) -> Iterator[Figure]:
    if (found := profile.stats.generation) is None:
        return
    if found.first_token_ms is not None:
        prompt = f"{count(found.prompt_tokens / found.calls)} tokens" if found.prompt_tokens else ""
        hint = f"prefill of {prompt}" if prompt else "prefill"
        hint += f", median of {found.calls:,}" if found.calls > 1 else ""
        yield Figure("First token", duration(found.first_token_ms), hint)
    if found.step_ms:
        hint = f"{duration(found.step_ms)} a step"
        yield Figure("Decoding", f"{rate(found.tokens_per_s)} tokens/s", hint)
        if is_known(share := share_of(bandwidth_bound(profile), found.step_ms)) and share:
            hint = (
                f"{scaled(decoding_products(profile)[0], 'B')} a step at "
                f"{scaled(found.read_bytes_per_s, 'B/s')} would allow "
                f"{rate((found.tokens_per_s or 0) / share)} tokens/s"
            )
            yield Figure("Of memory bandwidth", percent(share), hint)


def stages_by_operator(profile: ProfileData) -> Iterator[Table]:
    return _side_by_side(profile, "Operator", "op", "name", "self_ms")


def stages_by_layer(profile: ProfileData) -> Iterator[Table]:
    return _side_by_side(profile, "Layer", "module", "detail", "total_ms")


def _bars(
    title: str, caption: str, parts: tuple[tuple[str, float, str], ...], options: ViewOptions
) -> Chart:
    bars = [Bar(name, duration(ms), [(ms, colour, duration(ms))]) for name, ms, colour in parts]
    return Chart(title, caption, bar_chart(bars, options.dark))


def _side_by_side(
    profile: ProfileData, title: str, kind: str, key: str, time: str
) -> Iterator[Table]:
    if not profile.stats.generation:
        return
    events = {stage: typical_events(profile, stage) for stage in STAGES}
    times = pd.DataFrame(
        {
            stage: some[some["kind"] == kind].astype({key: object}).groupby(key)[time].sum()
            for stage, some in events.items()
        }
    )
    largest = (times / times.sum()).max(axis=1).nlargest(_ROWS).index
    columns: Columns = {title: None, **dict.fromkeys(STAGES.values(), duration)}
    caption = f"{'Self' if time == 'self_ms' else 'Total'} time in one recorded step of each."
    if rows := list(times.loc[largest].itertuples()):
        yield table_of(
            f"Prefill and decoding by {title.lower()}", caption, columns, rows, (0, 1, 2)
        )
