"""The `dlprof-jupyter` command."""

import argparse
import io
import json
import math
import os
import runpy
import signal
import sys
import traceback
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

import dlprof_jupyter as dl
from dlprof_jupyter.base.errors import DlprofError

_TOO_SLOW, _FAILED, _INTERRUPTED = 1, 2, 130


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper) and stream.errors in ("strict", "surrogateescape"):
            stream.reconfigure(errors="replace")
    try:
        status: int = arguments.command(arguments)
        sys.stdout.flush()
    except DlprofError as error:
        print(f"dlprof-jupyter: {error}", file=sys.stderr)
        return _FAILED
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        # Otherwise Python complains again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _FAILED
    return status


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="dlprof-jupyter", description=dl.__doc__)
    parser.add_argument("--version", action="version", version=dl.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    run = commands.add_parser("run", help="profile a Python script", allow_abbrev=False)
    run.add_argument("--full", action="store_true", help="record everything; do not sample")
    run.add_argument("--memory", action="store_true", help="add the peak and who allocated it")
    run.add_argument("--name", help="the profile's name")
    run.add_argument("--save", metavar="PATH", help="save the profile; one for each rank")
    run.add_argument("--html", metavar="OUT", help="write an HTML report")
    run.add_argument("-q", "--quiet", action="store_true", help="print no summary")
    run.add_argument("script", metavar="SCRIPT")
    run.add_argument("script_arguments", metavar="ARGS", nargs=argparse.REMAINDER)
    run.set_defaults(command=_run)

    report = commands.add_parser("report", help="summarise a saved profile, logs or traces")
    report.add_argument("files", metavar="FILE", nargs="+")
    form = report.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print the figures and tables as JSON")
    form.add_argument("--html", metavar="OUT", help="write an HTML report")
    report.set_defaults(command=_report)

    diff = commands.add_parser("diff", help="explain the time of B against the reference A")
    diff.add_argument("a", metavar="A")
    diff.add_argument("b", metavar="B")
    diff.add_argument(
        "--fail-above",
        metavar="PCT",
        type=_percentage,
        help="exit with 1 if B is more than PCT percent slower",
    )
    diff.set_defaults(command=_diff)
    return parser


def _percentage(text: str) -> float:
    try:
        value = float(text.removesuffix("%"))
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise argparse.ArgumentTypeError(f"{text!r} is not a percentage")
    return value


def _run(arguments: argparse.Namespace) -> int:
    from dlprof_jupyter.profiles.writing import check_writable

    script = Path(arguments.script)
    if not script.is_file():
        raise DlprofError(f"Cannot run {script}: there is no such file.")
    job, outputs = _place_in_job(), [arguments.save, arguments.html]
    if job:
        outputs[0] = outputs[0] or f"{script.stem}.dlprof"
        outputs = [path and _named_for_rank(path, job[0]) for path in outputs]
    # Resolved now, because the script may change the working folder.
    save, html = (check_writable(path) if path else None for path in outputs)
    _refuse_overwriting([script], save, html)
    sys.argv = [arguments.script, *arguments.script_arguments]
    sys.path.insert(0, str(script.resolve().parent))
    recording = dl.record(arguments.name or script.name, arguments.full, arguments.memory)
    status, process = 0, os.getpid()
    if job:
        # When one rank fails torchrun ends the others, whose profiles would be lost.
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        with recording:
            runpy.run_path(arguments.script, run_name="__main__")
    except BaseException as error:
        status = _status_of(error, arguments.script)
    if os.getpid() != process:
        return status
    sys.stdout.flush()
    if job:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    profile = _of_one_rank(recording.profile, *job) if job else recording.profile
    if not arguments.quiet and not (job and job[0]):
        print(profile, file=sys.stderr)
    try:
        if save:
            profile.save(save)
            if job and not arguments.quiet:
                print(f"Rank {job[0]} wrote {save}", file=sys.stderr)
        if html:
            profile.export(html, "html")
    except DlprofError as error:
        print(f"dlprof-jupyter: {error}", file=sys.stderr)
        return status or _FAILED
    return status


def _place_in_job() -> tuple[int, int] | None:
    """The rank and the number of ranks, as torchrun and other launchers state them."""
    rank, ranks = (os.environ.get(name, "") for name in ("RANK", "WORLD_SIZE"))
    if not (rank.isdecimal() and ranks.isdecimal() and int(rank) < int(ranks) < 1 << 31):
        return None
    is_job = int(ranks) > 1 or "TORCHELASTIC_RUN_ID" in os.environ
    return (int(rank), int(ranks)) if is_job else None


def _named_for_rank(path: str, rank: int) -> str:
    if os.path.isdir(path):
        return path
    stem, suffix = os.path.splitext(path)
    return f"{stem}.rank{rank}{suffix}"


def _of_one_rank(profile: "dl.Profile", rank: int, ranks: int) -> "dl.Profile":
    from dlprof_jupyter.profiles.profile import tables_of

    tables: dict[str, Any] = {
        name: table.assign(rank=rank).astype({"rank": "Int64"})
        for name, table in tables_of(profile).items()
        if "rank" in table
    }
    environment = msgspec.structs.replace(profile.environment, world_size=ranks)
    return replace(profile, environment=environment, **tables)


def _status_of(error: BaseException, script: str) -> int:
    """Report the end of a script as Python itself would."""
    if isinstance(error, SystemExit):
        if error.code is None or isinstance(error.code, int):
            return error.code or 0
        print(error.code, file=sys.stderr)
        return 1
    frames = error.__traceback__
    while frames is not None and frames.tb_frame.f_code.co_filename != script:
        frames = frames.tb_next
    traceback.print_exception(type(error), error, frames)
    return _INTERRUPTED if isinstance(error, KeyboardInterrupt) else 1


def _refuse_overwriting(inputs: Sequence[str | Path], *outputs: str | Path | None) -> None:
    for output in outputs:
        if output and os.path.realpath(output) in map(os.path.realpath, inputs):
            raise DlprofError(f"Cannot write {output}: it is also an input.")


def _report(arguments: argparse.Namespace) -> int:
    _refuse_overwriting(arguments.files, arguments.html)
    profile = dl.load(arguments.files)
    if arguments.json:
        print(json.dumps(_as_json(profile), indent=1, allow_nan=False))
    elif arguments.html:
        print(f"Wrote {profile.export(arguments.html, 'html')[0]}")
    else:
        print(profile)
    return 0


def _as_json(profile: "dl.Profile") -> Any:
    from dlprof_jupyter.profiles.profile import slowest_rank_of, tables_of
    from dlprof_jupyter.views.headlines import verdict

    tables = {
        name: table.astype(object).where(table.notna(), None).to_dict("records")
        for name, table in tables_of(profile).items()
        if name not in ("events", "memory_curve")
    }
    document = {
        "name": profile.name,
        "source": profile.source,
        "verdict": verdict(slowest_rank_of(profile)),
        "wall_ms": profile.wall_ms,
        "stats": msgspec.structs.asdict(profile.stats),
        "environment": msgspec.structs.asdict(profile.environment),
        "notes": profile.notes,
        "damaged": profile.damaged,
        **tables,
    }
    # The round trip turns NaN into null.
    return msgspec.json.decode(msgspec.json.encode(document))


def _diff(arguments: argparse.Namespace) -> int:
    comparison = dl.compare(dl.load(arguments.a), dl.load(arguments.b))
    print(comparison)
    if arguments.fail_above is None:
        return 0
    # Medians, where steps are alike: warm-up and one slow step should not fail a build.
    a, b, measure = comparison.a_median_ms, comparison.b_median_ms, "median step"
    if comparison.basis != "step" or not (a and b):
        a, b = comparison.a_ms, comparison.b_ms
        measure = "time per sample" if comparison.basis == "sample" else "total time"
    if not a:
        raise DlprofError(f"Cannot apply --fail-above: {arguments.a} holds no time.")
    change = 100 * (b / a - 1)
    failed = change > arguments.fail_above
    print(
        f"\n{'FAILED' if failed else 'Passed'}: the {measure} changed by {change:+.1f}%, "
        f"and the limit is {arguments.fail_above:+g}%."
    )
    return _TOO_SLOW if failed else 0
