"""The Findings: what to change, with its evidence, its code and its trial."""

from collections.abc import Iterator

from dlprof_jupyter.analysis.findings.finding import Finding
from dlprof_jupyter.analysis.findings.prepared_profile import PreparedProfile
from dlprof_jupyter.analysis.findings.ranking import findings_of
from dlprof_jupyter.analysis.findings.snippets import trial_line
from dlprof_jupyter.base.units import counted, duration, is_known, percent
from dlprof_jupyter.profiles.profile import ModelIdentity, ProfileData, slowest_rank_of
from dlprof_jupyter.views import headlines
from dlprof_jupyter.views.blocks import (
    Action,
    Block,
    Code,
    Figure,
    Figures,
    Heading,
    Text,
    ViewOptions,
)


def findings(profile: ProfileData, options: ViewOptions) -> Iterator[Block]:
    found, run = findings_of(profile), PreparedProfile(slowest_rank_of(profile))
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
            yield from _trial(run, finding, finding.remedy)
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
        yield Figure("Mostly in", headlines.cut_in_the_middle(finding.module))


def _trial(run: PreparedProfile, finding: Finding, remedy: str) -> Iterator[Block]:
    # Imported here, so that listing the tabs does not wait for SciPy.
    from dlprof_jupyter.views.optimization import evidence_for

    evidence, is_settled = evidence_for(remedy, _models_behind(run.profile, finding))
    yield from evidence
    if not is_settled:
        yield Action("Try it", f"try {remedy}")
        yield Text("To measure it on a copy, and apply it if it wins, start the cell with:")
        yield Code(trial_line(run, remedy))


def _models_behind(profile: ProfileData, finding: Finding) -> list[ModelIdentity]:
    """Those whose trials bear on a finding: the one that it names, or all that ran together."""
    models, path = profile.models, f"{finding.module}."
    named = [model for root, model in models.items() if path.startswith(f"{root}.")]
    if all(models.values()):
        named.append(frozenset().union(*models.values()))
    return [model for model in named if model]
