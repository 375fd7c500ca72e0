"""A profile's export as one file for the browser to download."""

import re
import shutil
import tempfile
import unicodedata
from pathlib import Path

from dlprof_jupyter.api.profile import Profile

_SUFFIXES = {"profile": ".dlprof", "html": ".html", "chrome": ".json.gz"}


def download(profile: Profile, format: str) -> tuple[str, bytes]:
    """The file's name and content. A format of several files comes as a zip archive."""
    stem = _stem_of(profile.name)
    with tempfile.TemporaryDirectory(prefix="dlprof-") as folder:
        target = Path(folder, stem + _SUFFIXES.get(format, f"-{format}"))
        if format == "profile":
            profile.save(target)
        elif format in _SUFFIXES:
            profile.export(target, format)
        else:
            target.mkdir()
            profile.export(target, format)
            target = Path(shutil.make_archive(str(target), "zip", target))
        return target.name, target.read_bytes()


def _stem_of(name: str) -> str:
    """Letters, their marks and digits stay, in any script. Sixty of them fit in 255 bytes."""
    kept = (one if unicodedata.category(one)[0] in "LMN" or one in "._" else "-" for one in name)
    return re.sub("-+", "-", "".join(kept)).strip("-.")[:60] or "profile"
