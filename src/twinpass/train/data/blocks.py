"""One pass over the sources: each record is checked, tokenised and stored, and some are held out."""

import hashlib
import logging
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, islice, zip_longest
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .conversations import Conversation
from .encoding import Encoder, Example
from .files import RawRecord
from .loader import Block, Examples, choose_held_out
from .report import DataReport
from .shapes import ConversationPair, Document, DocumentReader
from .sources import Source
from .store import Selection, StoredExamples

logger = logging.getLogger(__name__)

BLOCK_CHARACTERS = 1 << 26  # of a stream, that are shuffled together
_ENCODE_BATCH = 256  # documents that are tokenised together
_PROGRESS_EVERY = 200  # such batches


class BlockReader:
    """Reads the sources once, as one block, or if they are streamed and large, as several."""

    reader_class = DocumentReader
    encoder_class = Encoder

    def __init__(
        self,
        sources: Sequence[Source],
        tokenizer: Any,
        report: DataReport,
        *,
        seq_len: int,
        vocab_size: int | None,
        named_columns: Mapping[str, str],
        system: str | None,
        is_streamed: bool,
    ) -> None:
        self._encoder = self.encoder_class(tokenizer, seq_len, report, vocab_size)
        self._reader = self.reader_class(named_columns, report, system)
        self._is_streamed = is_streamed
        records = read_records(sources, is_streamed)
        self._documents = filter(None, map(self._reader.read, records))
        self._next_document = next(self._documents, None)

    @property
    def is_finished(self) -> bool:
        """Whether every record has been read."""
        return self._next_document is None

    @property
    def fields_found(self) -> set[str]:
        """The fields whose named column some record has had."""
        return self._reader.fields_found

    def skip_block(self) -> None:
        """Pass over a block without tokenising it."""
        for _ in self._block_documents():
            pass

    def read_block(self, held_out_share: float = 0, seed: int = 0) -> Block:
        """Return the next block. A record is held out with all its examples."""
        digest = hashlib.sha256()
        kinds: set[type] = set()

        def examples_by_record() -> Iterator[list[Example]]:
            documents = self._block_documents()
            num_batches = 0
            while batch := list(islice(documents, _ENCODE_BATCH)):
                for document in batch:
                    digest.update(document.serialised.encode())
                    kinds.add(type(document.content))
                yield from self._encoder.encode(batch)
                num_batches += 1
                if num_batches % _PROGRESS_EVERY == 0:
                    logger.info("Tokenised up to %s", batch[-1].location)

        stored = StoredExamples(examples_by_record())
        held_out_records = choose_held_out(stored.num_records, held_out_share, seed)
        is_held_out = np.isin(np.arange(stored.num_records), list(held_out_records))
        return Block(
            examples=self._select(stored, ~is_held_out),
            held_out=self._select(stored, is_held_out),
            num_held_out=len(held_out_records),
            digest=digest.hexdigest(),
            has_conversations=bool(kinds & {Conversation, ConversationPair}),
            is_last=self.is_finished,
        )

    def _select(self, stored: StoredExamples, is_selected: NDArray[np.bool_]) -> Examples:
        """Return the examples of the records that `is_selected [records]` marks."""
        return Selection(stored, np.flatnonzero(is_selected[stored.record_numbers]))

    def _block_documents(self) -> Iterator[Document]:
        num_characters = 0
        while self._next_document is not None and not (self._is_streamed and num_characters >= BLOCK_CHARACTERS):
            document = self._next_document
            self._next_document = next(self._documents, None)
            num_characters += len(document.serialised)
            yield document


def read_records(sources: Sequence[Source], is_streamed: bool) -> Iterator[RawRecord]:
    """Return the records of one source after another. A stream may never end, so there the sources take turns."""
    passes = [source.read() for source in sources]
    if is_streamed:
        return filter(None, chain.from_iterable(zip_longest(*passes)))
    return chain.from_iterable(passes)
