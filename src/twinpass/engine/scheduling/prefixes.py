"""The names under which the prefix cache keeps state, and the places at which later prompts are likely to resume."""

from array import array
from collections import OrderedDict
from collections.abc import Sequence
from hashlib import sha256

from .request import Request, TokenSequence

_MAX_REMEMBERED_KEYS = 2**16
# A chat template may end a prompt with a few tokens, such as `<think>`, that it leaves out of the next turn. They are
# taken to fill at most one part in this many of a page.
_TEMPLATE_TAILS_PER_PAGE = 8


def page_key(previous: bytes, tokens: Sequence[int]) -> bytes:
    """Name a full page by every token up to its end. A collision would serve another prompt's KV, hence SHA-256."""
    return sha256(previous + array("i", tokens).tobytes()).digest()


class Prefixes:
    """Names the prefixes that end with a page, and remembers the branch points, at which two prompts have parted.

    Full attention can resume after any page. A window or a recurrent state can do so only where its state was kept, and
    there is no room to keep it everywhere. Branch points are among the places where it is.
    """

    def __init__(self, block_size: int, enabled: bool) -> None:
        self.block_size = block_size
        self.enabled = enabled  # whether the prefix cache is read and written
        self.forget()

    def forget(self) -> None:
        """Forget every prompt that was seen."""
        self._seen: OrderedDict[bytes, None] = OrderedDict()  # both have the least recently seen key first
        self._branch_points: OrderedDict[bytes, None] = OrderedDict()

    def key(self, sequence: TokenSequence, index: int) -> bytes:
        """Return the name of a sequence's tokens to the end of its page `index`, under its adapter and its salt."""
        keys = sequence.page_keys
        while len(keys) <= index:
            previous = keys[-1] if keys else _root_key(sequence.request)
            start = len(keys) * self.block_size
            keys.append(page_key(previous, sequence.token_ids[start : start + self.block_size]))
        return keys[index]

    def may_publish(self, sequence: TokenSequence) -> bool:
        """Return whether the state of this sequence may enter the prefix cache."""
        return self.enabled and sequence.may_publish

    def max_cached_pages(self, sequence: TokenSequence) -> int:
        """Return how many of a sequence's leading pages may come from the prefix cache."""
        return sequence.max_cached_tokens // self.block_size if self.enabled else 0

    def record_prompt(self, request: Request) -> None:
        """Remember a prompt, and make the end of the last page that it shares with an earlier one a branch point."""
        if not self.enabled:
            return
        sequence = request.sequences[0]
        keys = [self.key(sequence, index) for index in range(len(request.prompt) // self.block_size)]
        usable_keys = keys[: self.max_cached_pages(sequence)]
        last_shared_key = next((key for key in reversed(usable_keys) if key in self._seen), None)
        if last_shared_key is not None:
            _remember(self._branch_points, last_shared_key)
        for key in reversed(keys):
            _remember(self._seen, key)

    def is_branch_point(self, sequence: TokenSequence, index: int) -> bool:
        """Return whether prompts have parted at the end of this full page of the sequence."""
        return self.key(sequence, index) in self._branch_points

    def prompt_ends(self, request: Request) -> tuple[int, int]:
        """Return how many of a prompt's pages the next turn of its chat reuses, and how many a repeat of it does."""
        template_tail = max(self.block_size // _TEMPLATE_TAILS_PER_PAGE, 1)
        length = len(request.prompt)
        return max(length - template_tail, 0) // self.block_size, (length - 1) // self.block_size


def _root_key(request: Request) -> bytes:
    """Return what precedes a request's first page. A salt goes in as its hash, so it cannot pose as an earlier page."""
    adapter_key = b"" if request.lora is None else request.lora.key
    return b"salt" + sha256(request.cache_salt).digest() + adapter_key if request.cache_salt else adapter_key


def _remember(keys: OrderedDict[bytes, None], key: bytes) -> None:
    keys[key] = None
    keys.move_to_end(key)
    if len(keys) > _MAX_REMEMBERED_KEYS:
        keys.popitem(last=False)
