"""From documents to token ids and labels."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...models.batches import IGNORED_LABEL
from .documents import Conversation, Document

_END_TOKEN = "<|end|>"
_TURN_TOKEN = "<|turn|>"
_BYTE_CHAT_TEMPLATE = (
    "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
_PLACEHOLDER = "\ue000"  # a private-use character, which no template writes


class Example(NamedTuple):
    """One tokenised document. As in transformers, the labels are not shifted."""

    token_ids: NDArray[np.int64]  # [tokens]
    labels: NDArray[np.int64]  # [tokens]: the token id, or IGNORED_LABEL where there is no loss
    splittable: bool  # a text may continue in another row, and a conversation may not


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


def encode(documents: Sequence[Document], tokenizer: Any) -> list[Example]:
    """Return an example for each document.

    A text ends with the end token, and all its tokens have labels. In a conversation only the assistant's turns do.
    """
    # The texts go through the tokenizer in one call, which it spreads over threads.
    texts = [document.content for document in documents if isinstance(document.content, str)]
    tokenised_texts = iter(tokenizer(texts, verbose=False).input_ids if texts else ())
    examples = []
    for document in documents:
        if isinstance(document.content, str):
            examples.append(_text_example(next(tokenised_texts), tokenizer.eos_token_id))
        else:
            examples.append(_conversation_example(document.content, document.location, tokenizer))
    return examples


def _text_example(text_ids: list[int], eos_token_id: int | None) -> Example:
    """Return a text's example, with the end token added if the tokenizer has one and has not added it."""
    if eos_token_id is not None and text_ids[-1:] != [eos_token_id]:
        text_ids = [*text_ids, eos_token_id]
    token_ids = np.array(text_ids, np.int64)
    return Example(token_ids, labels=token_ids, splittable=True)


def _conversation_example(messages: Conversation, location: str, tokenizer: Any) -> Example:
    """Render a conversation with the chat template, and label the tokens that overlap an assistant's turn."""
    from jinja2 import TemplateError

    if not tokenizer.chat_template:
        raise ValueError(f"{location}: 'messages' need a chat template, and the tokenizer has none; name another")
    try:
        text = tokenizer.apply_chat_template(messages, tokenize=False)
        spans = list(_assistant_spans(messages, text, tokenizer))
    except (TemplateError, TypeError, ValueError) as error:
        raise ValueError(f"{location}: the chat template does not suit the conversation: {error}") from None

    encoding = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    token_ids = np.array(encoding.input_ids, np.int64)
    token_starts, token_ends = np.array(encoding.offset_mapping).T  # in characters
    has_label = np.zeros(len(token_ids), bool)
    for span_start, span_end in spans:
        # Some tokenizers trim a token of blanks to no characters, so that it may both start and end at `span_start`.
        reaches_span = (token_ends > span_start) | (token_starts >= span_start)
        has_label |= reaches_span & (token_starts < span_end)
    return Example(token_ids, labels=np.where(has_label, token_ids, IGNORED_LABEL), splittable=False)


def _assistant_spans(messages: Conversation, text: str, tokenizer: Any) -> Iterator[tuple[int, int]]:
    """Yield the start and end of each range of characters in `text`, the rendered messages, that the model would write.

    A range goes from the end of a generation prompt to the end of that turn. A first message answers nothing, so it has
    no range.
    """

    def render(conversation: Conversation, add_generation_prompt: bool = False) -> str:
        return tokenizer.apply_chat_template(conversation, tokenize=False, add_generation_prompt=add_generation_prompt)

    for index, message in enumerate(messages):
        if message["role"] != "assistant" or index == 0:
            continue
        history = messages[:index]
        prompt = render(history, add_generation_prompt=True)
        prompt_and_answer = render([*history, message])
        if not text.startswith(prompt):
            raise ValueError(f"its generation prompt before message {index + 1} is not the start of the whole text")
        if text.startswith(prompt_and_answer):
            yield len(prompt), len(prompt_and_answer)
            continue
        # Some templates, such as Qwen3's, write a turn differently when it is the last. The turn then ends at the
        # marker that follows every answer, which a placeholder answer reveals.
        with_placeholder = render([*history, {"role": "assistant", "content": _PLACEHOLDER}])
        end_marker = with_placeholder.rpartition(_PLACEHOLDER)[2]
        marker_start = text.find(end_marker, len(prompt))
        if not end_marker or marker_start < 0:
            raise ValueError(f"it does not mark the end of message {index + 1}")
        yield len(prompt), marker_start + len(end_marker)
