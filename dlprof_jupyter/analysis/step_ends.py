"""Which updates end a step when several optimizers take turns, in a recording or a trace."""

from collections import Counter
from itertools import pairwise

import numpy as np


def closing_updates(updates: np.ndarray, roles: np.ndarray, has_pass: np.ndarray) -> np.ndarray:
    """`roles` numbers each update's optimizer. A step holds no optimizer twice."""
    if len(np.unique(roles)) < 2:
        return updates
    # Updates with no pass between them share their gradients.
    bundles: list[set[int]] = []
    lasts: list[int] = []
    for update, role, is_new in zip(updates, roles.tolist(), has_pass, strict=True):
        if is_new or not bundles or role in bundles[-1]:
            bundles.append(set())
            lasts.append(0)
        bundles[-1].add(role)
        lasts[-1] = update
    # An optimizer that steps less often joins the step before it, unless the run opens with it.
    uses = Counter(roles.tolist())
    opening = [max(uses[role] for role in bundle) for bundle in bundles[:2]]
    backwards = opening[0] < opening[-1] and len(bundles) > 2 and bool(bundles[1] & bundles[2])
    if backwards:
        bundles.reverse()
    cuts, stepped = [], set(bundles[0])
    for bundle, following in pairwise([*bundles[1:], set()]):
        cuts.append(bool(bundle & stepped or bundle & following))
        stepped = bundle if cuts[-1] else stepped | bundle
    return np.array(lasts)[[*(reversed(cuts) if backwards else cuts), True]]
