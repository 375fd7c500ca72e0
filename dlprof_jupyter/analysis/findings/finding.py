"""One piece of advice."""

import math
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Finding:
    """What to change, why this profile suggests it, and what that might save."""

    id: str
    title: str
    evidence: str
    code: str
    """Python to paste."""
    saving_ms: float = math.nan
    """A cautious estimate for the whole profile. NaN where none can be made."""
    method: str | None = None
    """How the saving was estimated."""
    module: str | None = None
    """The path of the module most concerned."""
    remedy: str | None = None
    """The remedy with which `dl.optimize` tries this."""
