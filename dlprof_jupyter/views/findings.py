"""The Findings: what to change, with its evidence, its code and its trial."""

from collections.abc import Iterator
from typing import Any

from dlprof_jupyter import reports
from dlprof_jupyter.analysis.findings.finding import Finding
from dlprof_jupyter.analysis.findings.prepared_profile import PreparedProfile
from dlprof_jupyter.analysis.findings.snippets import optimize_call
from dlprof_jupyter.base.units import counted, duration, is_known, percent
from dlprof_jupyter.profiles.profile import ProfileData, slowest_rank_of
from dlprof_jupyter.views import headlines
from dlprof_jupyter.views.blocks import (
    Block,
    Code,
    Figure,
    Figures,
    Heading,
    Link,
    Text,
    ViewOptions,
)


def findings(profile: ProfileData, options: ViewOptions) -> Iterator[Block]:
    found, run = profile.findings, PreparedProfile(slowest_rank_of(profile))
    if found:
        yield Text(
            f"{counted(len(found), 'change')} to try, ranked by estimated saving.", "verdict"
        )
        yield Text(
            "Savings are estimates for the whole profile, less warm-up and the cost of recording. "
            f"They overlap, so do not add them up. Operator times are {headlines.basis(profile)}."
        )
    else:
        yield Text("No check found anything to change.", "verdict")
    if run.on_gpu:
        yield Text("This work ran on a GPU, so the checks about CPU work were left out.")
    elif profile.stats.setup is None:
        yield Text("Some checks need facts that this file lacks. A run under %%dlprof has them.")
    for number, finding in enumerate(found, 1):
        yield Heading(f"{number}. {finding.title}")
        yield Text(finding.evidence)
        yield Figures("", list(_figures(run, finding)))
        yield Code(finding.code)
        if finding.remedy:
            yield from _trial(run, finding)
    if figures := list(headlines.usage_figures(run.profile)):
        yield Heading("Measured by the system")
        yield Figures("", figures)
    if run.usage.no_counters:
        yield Text(
            "Instructions per cycle and cache misses need hardware counters, and "
            f"{run.usage.no_counters}."
        )


def _figures(run: PreparedProfile, finding: Finding) -> Iterator[Figure]:
    if is_known(finding.saving_ms):
        saving = f"{duration(finding.saving_ms)} ({percent(finding.saving_ms, run.whole_ms)})"
        yield Figure("Estimated saving", saving, finding.method or "")
    if finding.module:
        yield Figure("Mostly in", headlines.shortened(finding.module))


def _trial(run: PreparedProfile, finding: Finding) -> Iterator[Block]:
    trial = _last_trial(finding.remedy)
    if trial is None:
        if "dl.optimize(" not in finding.code:
            yield Text("To measure it on a copy, with a function that runs one step:")
            yield Code(optimize_call(run, finding.remedy))
        return
    tried = ", ".join(_added(trial))
    beside = f", on top of {trial.against.replace('+', ', ')}" if trial.against else ""
    yield Text(f"The latest dl.optimize run tried {tried}{beside}:")
    figures = [Figure("Outcome", trial.outcome)]
    if is_known(trial.before_ms) and is_known(trial.after_ms):
        figures.append(Figure("Step before", duration(trial.before_ms)))
        figures.append(Figure("Step after", duration(trial.after_ms)))
    if is_known(trial.speedup):
        interval = f"{trial.low:.2f} to {trial.high:.2f}" if is_known(trial.low) else ""
        figures.append(Figure("Speed-up", f"{trial.speedup:.2f}×", interval))
    yield Figures("", figures)
    if isinstance(trial.detail, str) and trial.detail:
        yield Text(trial.detail)
    yield Link("Show the trial", "optimization")


def _last_trial(remedy: str | None) -> Any:
    report = reports.latest.get("optimization")
    trials = () if report is None else report.trials.itertuples()
    fitting = [trial for trial in trials if remedy in _added(trial)]
    # The gain of a combination is not this remedy's own, so a trial that adds only it comes first.
    return min(reversed(fitting), key=lambda trial: len(_added(trial)), default=None)


def _added(trial: Any) -> list[str]:
    return [one for one in trial.remedies.split("+") if one not in trial.against.split("+")]
