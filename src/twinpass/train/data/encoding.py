"""From documents to token ids and labels."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...chat import encode_conversation
from ...models.batches import IGNORED_LABEL
from .conversations import Conversation
from .prefixes import common_prefix_length
from .report import DataReport
from .shapes import Completion, Document, Text, Tokens

_END_TOKEN = "<|end|>"
_TURN_TOKEN = "<|turn|>"
_BYTE_CHAT_TEMPLATE = (
    "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
# The fields of a message that `twinpass.chat` reads or checks, whether or not the template names them.
_MESSAGE_FIELDS = {"role", "content", "tool_calls", "weight", "reasoning_content", "reasoning", "thinking"}


class Example(NamedTuple):
    """One sequence to learn from. As in transformers, the labels are not shifted."""

    token_ids: NDArray[np.int64]  # [tokens]
    labels: NDArray[np.int64]  # [tokens]: the token id, or IGNORED_LABEL where there is no loss
    splittable: bool  # a text may continue in another row, and an answer may not

    @property
    def num_targets(self) -> int:
        """The number of tokens that have a loss. Nothing predicts the first token, so it has none."""
        return int(np.count_nonzero(self.labels[1:] != IGNORED_LABEL))


def byte_tokenizer() -> Any:
    """Return the tokenizer of a new model that is given none: a token for each byte, and a chat template."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {character: token_id for token_id, character in enumerate(alphabet)}
    backend = Tokenizer(models.BPE(vocabulary, merges=[]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens([_END_TOKEN, _TURN_TOKEN])
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=_END_TOKEN, chat_template=_BYTE_CHAT_TEMPLATE)


class Encoder:
    """Gives documents their examples, cut to the length of a row, and counts in `report` what that costs."""

    def __init__(self, tokenizer: Any, seq_len: int, report: DataReport, vocab_size: int | None = None) -> None:
        self._tokenizer = tokenizer
        self._seq_len = seq_len
        self._report = report
        self._num_token_ids = max(tokenizer.get_vocab().values()) + 1
        self._vocab_size = vocab_size or self._num_token_ids  # of the model
        with_special_tokens = tokenizer("a").input_ids
        self._adds_bos = with_special_tokens[:1] == [tokenizer.bos_token_id]
        self._adds_eos = with_special_tokens[-1:] == [tokenizer.eos_token_id]

    def encode(self, documents: Sequence[Document]) -> list[list[Example]]:
        """Return the examples of each document. A conversation may have several, and a dropped document has none."""
        # The texts go through the tokenizer in one call, which it spreads over threads.
        texts = [document.content.text for document in documents if isinstance(document.content, Text)]
        tokenised_texts = iter(self._tokenise(texts))
        examples_by_document = []
        for location, content, _ in documents:
            try:
                if isinstance(content, Text):
                    token_ids = self._with_end_token(next(tokenised_texts))
                    examples = [make_example(token_ids, labels=None)]
                elif isinstance(content, Completion):
                    examples = [self._completion_example(content)]
                elif isinstance(content, Tokens):
                    examples = [self._ready_example(content)]
                else:
                    assert isinstance(content, Conversation)
                    self._check_conversation(content, location)
                    examples = self._conversation_examples(content)
                self._check_model_has_tokens(examples)
            except ValueError as error:
                raise ValueError(f"{location}: {error}") from None
            examples_by_document.append(self._fit(examples, location))
        return examples_by_document

    def _check_model_has_tokens(self, examples: list[Example]) -> None:
        if self._vocab_size >= self._num_token_ids:
            return
        for example in examples:
            token_id = int(max(example.token_ids.max(initial=0), example.labels.max(initial=0)))
            if token_id >= self._vocab_size:
                raise ValueError(
                    f"the token {self._tokenizer.convert_ids_to_tokens(token_id)!r} has the id {token_id}, and the "
                    f"model's ids end at {self._vocab_size - 1}; remove it, or name a tokenizer that fits"
                )

    def _tokenise(self, texts: list[str]) -> list[list[int]]:
        """Return each text's ids, with no second BOS token and with no end token added."""
        tokenised = self._tokenizer(texts, verbose=False).input_ids if texts else []
        for token_ids in tokenised:
            if self._adds_eos:
                del token_ids[-1]
            if self._adds_bos and token_ids[1:2] == token_ids[:1]:
                del token_ids[0]
        return tokenised

    def _with_end_token(self, token_ids: list[int]) -> list[int]:
        eos_token_id = self._tokenizer.eos_token_id
        return token_ids if eos_token_id is None or token_ids[-1:] == [eos_token_id] else [*token_ids, eos_token_id]

    def _completion_example(self, content: Completion) -> Example:
        """Label the completion and the end token, after the very tokens that the prompt has when it stands alone."""
        if self._tokenizer.chat_template:
            self._report.note(
                "A prompt and a completion that are strings are joined without the chat template. To learn them as a "
                "chat, name their columns: --column user=prompt --column assistant=completion"
            )
        prompt_ids, token_ids = self._tokenise([content.prompt, content.prompt + content.completion])
        if token_ids[: len(prompt_ids)] != prompt_ids:  # a token spans the joint
            apart = prompt_ids + self._tokenizer(content.completion, add_special_tokens=False, verbose=False).input_ids
            # Some tokenizers put a space before every text. With those the spanning token stays, and is learnt.
            if self._tokenizer.decode(apart) == self._tokenizer.decode(token_ids):
                token_ids = apart
        num_shared = common_prefix_length([prompt_ids, token_ids])
        token_ids = self._with_end_token(token_ids)
        return make_example(token_ids, labels=[IGNORED_LABEL] * num_shared + token_ids[num_shared:])

    def _ready_example(self, content: Tokens) -> Example:
        labels = [label for label in content.labels or () if label != IGNORED_LABEL]
        for name, values in (("input_ids", content.token_ids), ("labels", labels)):
            for value in (min(values, default=0), max(values, default=0)):
                if not 0 <= value < self._num_token_ids:
                    raise ValueError(
                        f"{name!r} has {value}, and the tokenizer's ids are 0 to {self._num_token_ids - 1}"
                    )
        pairs = zip(content.token_ids, content.labels or (), strict=False)
        if any(label not in (token_id, IGNORED_LABEL) for token_id, label in pairs):
            self._report.note(
                "Some labels differ from their input_ids. Labels must not be shifted: the loss does that."
            )
        return make_example(content.token_ids, content.labels)

    def _check_conversation(self, content: Conversation, location: str) -> None:
        """Raise if there is no chat template, and count what it would not use of a conversation."""
        template = self._tokenizer.chat_template
        if not template:
            raise ValueError("a conversation needs a chat template, and the tokenizer has none; give --chat-template")
        fields = dict.fromkeys(field for message in content.messages for field in message)
        for field in fields:
            if field not in _MESSAGE_FIELDS and not re.search(rf"[.'\"]{re.escape(str(field))}\b", str(template)):
                self._report.count(f"Not used by the chat template, the messages' field {field!r}", location)
        for name in content.template_kwargs or ():
            if name not in str(template):
                self._report.count(f"Not used by the chat template, the argument {name!r}", location)
        answers = [message["content"].rstrip() for message in content.messages if message["role"] == "assistant"]
        if self._tokenizer.eos_token and any(answer.endswith(self._tokenizer.eos_token) for answer in answers):
            self._report.count("Kept, an answer whose own text ends with an end token", location)

    def _conversation_examples(self, content: Conversation) -> list[Example]:
        labelled = encode_conversation(
            self._tokenizer, content.messages, tools=content.tools, template_kwargs=content.template_kwargs
        )
        return [make_example(tokens.token_ids, tokens.labels) for tokens in labelled]

    def _fit(self, examples: list[Example], location: str) -> list[Example]:
        """Cut a document's examples to the length of a row, and leave out those in which nothing is left to learn."""
        report = self._report
        kept = []
        num_targets = 0
        for example in examples:
            num_targets += example.num_targets
            if not example.splittable:
                report.longest = max(report.longest, len(example.token_ids))
                example = Example(example.token_ids[: self._seq_len], example.labels[: self._seq_len], splittable=False)
            if example.num_targets:
                kept.append(example)
        num_kept_targets = sum(example.num_targets for example in kept)
        if not num_targets:
            report.count("Dropped, no token to learn", location)
        elif not kept:
            report.count(f"Dropped, the answer lies beyond seq_len={self._seq_len}", location)
        elif num_kept_targets < num_targets:
            report.count(f"Cut, an answer ends beyond seq_len={self._seq_len}", location)
        report.num_examples += len(kept)
        report.num_tokens += sum(len(example.token_ids) for example in kept)
        report.num_targets += num_kept_targets
        report.num_lost_targets += num_targets - num_kept_targets
        return kept


def make_example(token_ids: Sequence[int], labels: Sequence[int] | None) -> Example:
    """Return an example. Without labels it is a text, all of which is learnt."""
    ids = np.array(token_ids, np.int64)
    return Example(ids, ids if labels is None else np.array(labels, np.int64), splittable=labels is None)
