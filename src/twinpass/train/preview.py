"""`preview`: what a run would learn from its data, without the run."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from importlib.util import find_spec
from itertools import groupby, islice
from typing import Any

import torch

from ..models.batches import IGNORED_LABEL
from .data import TrainingData
from .data.encoding import Example
from .data.preferences import Pair
from .data.report import counted
from .display import escape, printable
from .model_setup import ModelSetup
from .settings import Data, PathOrName, Settings

_NUM_SHOWN = 3  # examples, or preference pairs


@dataclass(frozen=True)
class PreviewExample:
    """One sequence that a run would learn from. As a string it is the text, with the learnt tokens in ⟦ and ⟧."""

    token_ids: list[int]
    labels: list[int]  # as many, and not shifted: the token's id, or -100 where there is no loss
    tokenizer: Any = field(repr=False, compare=False)
    pair: int | None = None  # for DPO, the index of the preference pair
    side: str | None = None  # and "chosen" or "rejected"

    def __str__(self) -> str:
        stretches = []
        start = 0
        for is_learnt, labels in groupby(self.labels, key=lambda label: label != IGNORED_LABEL):
            stop = start + len(list(labels))
            text = printable(self._decode(start, stop))
            stretches.append(f"⟦{text}⟧" if is_learnt else text)
            start = stop
        return "".join(stretches)

    def _decode(self, start: int, stop: int) -> str:
        """Decode a stretch after the token before it, since some tokenizers drop a space at the start of a text."""
        decode = partial(self.tokenizer.decode, clean_up_tokenization_spaces=False)
        context_start = max(start - 1, 0)
        context = decode(self.token_ids[context_start:start])
        return decode(self.token_ids[context_start:stop]).removeprefix(context)


class Preview(list[PreviewExample]):
    """A list of examples in the data's order. As a string it is the first few, and then the `summary`."""

    def __init__(self, examples: Iterable[PreviewExample], summary: str) -> None:
        super().__init__(examples)
        self.summary = summary  # the counts of records and tokens, and of all that is cut, dropped or not used

    def __str__(self) -> str:
        shown = []
        for index, example in enumerate(self):
            number = 1 + (index if example.pair is None else example.pair)
            if number > _NUM_SHOWN:
                break
            title = f"Example {number}" if example.pair is None else f"Pair {number}, {example.side}"
            num_learnt = sum(label != IGNORED_LABEL for label in example.labels[1:])
            heading = f"{title}: {counted(len(example.token_ids), 'token')}, {num_learnt:,} learnt ⟦like this⟧"
            shown.append(f"{heading}\n{example}")
        return "\n\n".join([*shown, self.summary])


def preview(
    model: PathOrName, data: Data, seq_len: int | None = None, tokenizer: PathOrName | None = None, **options: Any
) -> Preview:
    """Return all the examples that `train` would learn from, before they are shuffled and packed.

    `options` are those of `train`, but no record is held out unless `held_out` is given. This reads no weights and
    leaves no file. With `objective="dpo"` the examples are the chosen and then the rejected side of each pair.
    """
    options = {"held_out": 0} | options
    return _preview(None, model=model, data=data, seq_len=seq_len, tokenizer=tokenizer, **options)


def describe_data(**arguments: Any) -> str:
    """Return the text of a preview for the arguments of `train`, without holding all the examples in memory."""
    return str(_preview(_NUM_SHOWN, **arguments))


def preview_arguments(arguments: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments of a run as a preview takes them, which needs no folder, no length and no GPU."""
    if find_spec("datasets") is None:
        raise ValueError("a preview needs datasets; run pip install datasets")
    arguments = arguments | {"out": arguments.get("out") or "", "backend": "auto", "exact": False}
    if arguments.get("steps") is None and arguments.get("epochs") is None:
        arguments["steps"] = 1  # so that a large stream is not read whole
    return arguments


def describe_length(settings: Settings, num_steps: int) -> str:
    """Return the sentence that says how many steps a run's epochs come to."""
    return f"epochs={settings.epochs:g} with batch_size={settings.batch_size} is {counted(num_steps, 'step')}."


def _preview(max_examples: int | None, /, **arguments: Any) -> Preview:
    Settings.check_keywords(arguments)
    settings = Settings(**preview_arguments(arguments))
    setup = ModelSetup.from_settings(settings, torch.device("cpu"))
    setup.check_new_adapter(settings)
    data = setup.open_data(settings, run_format=2)
    examples = _list_examples(islice(data.examples(), max_examples), setup.tokenizer)
    return Preview(examples, escape(_summary(data, settings)))


def _list_examples(items: Iterable[Example | Pair], tokenizer: Any) -> Iterator[PreviewExample]:
    for index, item in enumerate(items):
        if not isinstance(item, Pair):
            yield PreviewExample(item.token_ids.tolist(), item.labels.tolist(), tokenizer)
            continue
        for side, examples in item._asdict().items():
            for token_ids, labels, _ in examples:
                yield PreviewExample(token_ids.tolist(), labels.tolist(), tokenizer, pair=index, side=side)


def _summary(data: TrainingData[Any], settings: Settings) -> str:
    if settings.epochs is None:
        return data.summary()
    num_steps = data.count_steps(settings.epochs, settings.batch_size)
    return f"{data.summary()}\n{describe_length(settings, num_steps)}"
