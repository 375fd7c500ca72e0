"""The code of findings about batches. Only a pipeline can sort and give the same answers."""

from dlprof_jupyter.analysis.findings.prepared_profile import PreparedProfile
from dlprof_jupyter.analysis.findings.snippets import by_hand, checked, comment
from dlprof_jupyter.profiles.facts import Feed

# Their answer for a text does not depend on its batch.
_SORTABLE = (
    "TextClassificationPipeline",
    "TokenClassificationPipeline",
    "ZeroShotClassificationPipeline",
    "FillMaskPipeline",
)
_SORTING = '''\
def sort_by_length(pipe):
    """A list of texts gets the same answers in the same order, from batches of like length."""
    plain = getattr(pipe, "unsorted_class", type(pipe))

    def call(self, *args, **options):
        texts = args[0] if args and "offset_mapping" not in options else None
        if type(texts) is not list or len(texts) < 2 or any(type(t) is not str for t in texts):
            return plain.__call__(self, *args, **options)
        lengths = [len(self.tokenizer.tokenize(text, verbose=False)) for text in texts]
        order = sorted(range(len(texts)), key=lengths.__getitem__, reverse=True)
        answers = plain.__call__(self, [texts[n] for n in order], *args[1:], **options)
        by_place = dict(zip(order, answers, strict=True))
        return [by_place[n] for n in range(len(texts))]

    pipe.__class__ = type(plain.__name__, (plain,), {{"__call__": call, "unsorted_class": plain}})


sort_by_length({0})'''
_SORTED_CALL = """\
order = sorted(range(len(texts)), key=lambda n: len(texts[n]), reverse=True)
by_place = dict(zip(order, {0}))
answers = [by_place[n] for n in range(len(texts))]"""
_GROUPED = """\
import torch

class LikeLengths(torch.utils.data.Sampler):
    def __init__(self, lengths, size):
        self.lengths, self.size = torch.as_tensor(lengths), size

    def __len__(self):
        return -(-len(self.lengths) // self.size)

    def __iter__(self):
        batches = []
        for part in torch.randperm(len(self.lengths)).split(50 * self.size):
            batches += part[self.lengths[part].argsort()].split(self.size)
        return (batches[n].tolist() for n in torch.randperm(len(batches)))"""
_OTHER_BATCHES = "The batches then hold other samples, so training takes a slightly other course."
_PAD_LESS = 'Pad each batch to its longest text: padding=True in place of padding="max_length".'


def grouping(run: PreparedProfile, feed: Feed, is_fixed: bool) -> str:
    code = _grouping(run, feed, checked(feed.caller))
    return f"{comment(_PAD_LESS)}\n{code}" if is_fixed else code


def batching(run: PreparedProfile) -> str:
    best = "%%dlopt on the cell reports the best size."
    if pipe := next((one for one in run.stats.feeds if one.framework == "pipeline"), None):
        return by_hand(
            f"Give the pipeline all the texts at once, with a batch size. {best} Sorting keeps "
            "the padding small. `texts` stands for your list.",
            _SORTED_CALL.format(_pipeline_call(checked(pipe.caller), 16)),
        )
    sort = " Sort texts by length first, and mask the padding." if run.stats.feeds else ""
    return by_hand(
        f"Stack the samples and call the model once for each batch, or give your DataLoader a "
        f"batch_size. {best}{sort} In training mode, batch norm then gives other results."
    )


def _grouping(run: PreparedProfile, feed: Feed, caller: str | None) -> str:
    if feed.framework == "pipeline":
        if caller and feed.caller_type in _SORTABLE:
            return _SORTING.format(caller)
        return by_hand(
            "Sort the texts by length, and put the answers back in order. `texts` stands for "
            "your list. Sampled text and padded features change with the batches.",
            _SORTED_CALL.format(_pipeline_call(caller, feed.batch_size)),
        )
    if feed.framework == "trainer":
        return by_hand(
            f"Let Trainer group the samples by length. {_OTHER_BATCHES} Older transformers "
            "take group_by_length = True instead.",
            f'{caller or "trainer"}.args.train_sampling_strategy = "group_by_length"',
        )
    if feed.framework == "sentence_transformer":
        return by_hand("Give encode all the texts in one call. It then sorts them by length.")
    if feed.with_grad and run.trains:
        return by_hand(
            f"Pass batch_sampler=LikeLengths(lengths, {feed.batch_size}) to your DataLoader, in "
            f"place of batch_size and shuffle; `lengths` has each sample's. {_OTHER_BATCHES}",
            _GROUPED,
        )
    return by_hand(
        "Go through the texts in the order of their length, and put the answers back in order. "
        "A DataLoader takes sampler=order. `texts` stands for your list, and `run` for your loop.",
        _SORTED_CALL.format("run([texts[n] for n in order])"),
    )


def _pipeline_call(caller: str | None, size: int) -> str:
    return f"{caller or 'pipe'}([texts[n] for n in order], batch_size={size})"
