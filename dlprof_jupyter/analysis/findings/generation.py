"""What slows the decoding of text."""

from dlprof_jupyter.analysis.findings.finding import Finding
from dlprof_jupyter.analysis.findings.precision import computes_bf16
from dlprof_jupyter.analysis.findings.prepared_profile import PreparedProfile
from dlprof_jupyter.analysis.findings.snippets import by_hand, model_of
from dlprof_jupyter.analysis.generation import decoding_products
from dlprof_jupyter.base.units import count, is_known

# A step on a few tokens costs about what a step on one does: both read all the weights.
_FREE_TOKENS = 8
_WORTH_A_CHANGE = 1.3


def cache_off(run: PreparedProfile) -> Finding | None:
    found = run.stats.generation
    if not found or not found.decoded_tokens:
        return None
    again = found.recomputed_tokens / found.decoded_tokens
    if again <= _FREE_TOKENS or not run.exceeds(found.decode_ms, 0.2):
        return None
    fraction = min(0.8, (1 - _FREE_TOKENS / again) ** 2)
    return Finding(
        id="cache_off",
        title="Keep a cache of keys and values while decoding",
        evidence=(
            f"Decoding takes {run.amount(found.decode_ms)}. For each new token, {found.path} "
            f"computes {count(again)} earlier ones again."
        ),
        saving_ms=found.decode_ms * fraction,
        method=f"{fraction:.0%} of the decoding, going by the length of the texts",
        code=by_hand(
            "Pass use_cache=True to generate; gradient checkpointing may have switched it off. In "
            "a loop of your own, give the model only the newest token, with the cache "
            "that it returned. The cache takes memory for each token."
        ),
        module=found.path,
    )


def slow_weights(run: PreparedProfile) -> Finding | None:
    found = run.stats.generation
    rates = found.weights_per_s if found else {}
    if not (found and found.step_ms and found.weight_type in rates) or found.recomputed_tokens:
        return None
    own, (_, products_ms) = found.weight_type or "", decoding_products(run.profile)
    # Many models overflow in float16.
    best = max((name for name in rates if name != "float16"), key=rates.__getitem__)
    ratio = rates[best] / rates[own]
    ms = found.decode_ms * min(1, products_ms / found.step_ms)
    if ratio < _WORTH_A_CHANGE or not is_known(products_ms) or not run.exceeds(ms, 0.2):
        return None
    # A processor that only converts the type would lose more on the prompts than it gains here.
    if best != "float32" and not computes_bf16(run.machine) and found.prefill_ms > ms / 10:
        return None
    effect = "raises the precision, and the weights take twice the memory"
    if best != "float32":
        effect = "leaves the weights with a precision of two or three digits, for good"
    return Finding(
        id="slow_weights",
        title=f"Decode with {best} weights",
        evidence=(
            f"Products with {own} weights take {run.amount(ms)} in decoding. Timed on this "
            f"machine, such products run {ratio:.1f} times as fast in {best}."
        ),
        saving_ms=0.8 * ms * (1 - 1 / ratio),
        method="four fifths of what that ratio would save",
        code=by_hand(
            f"This {effect}, so the text may change. Or load the model with dtype=torch.{best}.",
            f"import torch\n\n{model_of(run, found.path) or 'model'}.to(torch.{best})",
        ),
        module=found.path,
    )
