"""The errors and warnings that this package raises."""


class DlprofError(Exception):
    """The base of every error that dlprof-jupyter raises."""


class DlprofWarning(UserWarning):
    """A request was carried out, but probably not with the effect that was wanted."""


class ArgumentError(DlprofError, ValueError):
    """An argument cannot be used. Nothing was changed."""


class BadContent(DlprofError):
    """Why a file cannot be read. `load` adds the file's name."""
