"""The errors and warnings that this package raises."""


class DlprofError(Exception):
    """The base of every error that dlprof-jupyter raises."""


class DlprofWarning(UserWarning):
    """A request was carried out, but probably not with the effect that was wanted."""


class ArgumentError(DlprofError, ValueError):
    """An argument cannot be used. Nothing was changed."""


class BadContent(DlprofError):
    """Why a file cannot be read. `load` adds the file's name."""


class TrialError(DlprofError):
    """Code failed in a worker process. The user's own process is as it was."""


class WorkerLost(TrialError):
    """A worker process crashed, was killed or ran out of time, and is gone."""
