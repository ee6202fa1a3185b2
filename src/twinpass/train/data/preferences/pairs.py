"""From the document of a preference pair to the token ids and labels of its two sides."""

from collections.abc import Sequence
from typing import NamedTuple

from ....chat import render_prompt
from ....models.batches import IGNORED_LABEL
from ..conversations import Conversation
from ..encoding import Encoder, Example, make_example
from ..prefixes import common_prefix_length
from ..shapes import ConversationPair, Document, TextPair
from .layouts import SAME_SIDES

_SEPARATOR = make_example([], labels=[])


class Pair(NamedTuple):
    """The two sides of a preference. A side's log-probability is the sum over the tokens of it that have a label.

    A side is one sequence, with the prompt. It is several if it has several turns, and the chat template writes an
    earlier one differently once another follows.
    """

    chosen: list[Example]
    rejected: list[Example]

    @classmethod
    def from_stored(cls, examples: list[Example]) -> "Pair":
        """Undo `to_stored`."""
        separator = next(index for index, example in enumerate(examples) if not len(example.token_ids))
        return cls(examples[:separator], examples[separator + 1 :])

    def to_stored(self) -> list[Example]:
        """Return the sequences in one list, with an empty one between the sides."""
        return [*self.chosen, _SEPARATOR, *self.rejected]

    def to_lists(self) -> list[list[list[list[int]]]]:
        """Return the ids and the labels of each side's sequences as plain lists, which can be compared."""
        return [[[example.token_ids.tolist(), example.labels.tolist()] for example in side] for side in self]

    @property
    def sequences(self) -> list[Example]:
        """The sequences of the chosen side, and then those of the rejected one."""
        return [*self.chosen, *self.rejected]

    @property
    def num_tokens(self) -> int:
        """The number of tokens in all the sequences, each of which has the prompt."""
        return sum(len(example.token_ids) for example in self.sequences)

    @property
    def num_targets(self) -> int:
        """The number of tokens that are scored, on both sides."""
        return sum(example.num_targets for example in self.sequences)

    @property
    def has_equal_sides(self) -> bool:
        """Whether both sides have the same tokens and labels, so that nothing can be learnt."""
        chosen, rejected = self.to_lists()
        return chosen == rejected

    def cut(self, seq_len: int) -> "Pair":
        """Return the first `seq_len` tokens of each sequence, without the sequences in which none is scored."""
        sides = []
        for side in self:
            examples = (Example(ids[:seq_len], labels[:seq_len], splittable=False) for ids, labels, _ in side)
            sides.append([example for example in examples if example.num_targets])
        return Pair(*sides)


class PairEncoder(Encoder):
    """Gives each side of a pair its tokens, cut to `seq_len`, and counts in the report what that costs."""

    def encode(self, documents: Sequence[Document]) -> list[list[Example]]:
        """Return each document's pair as `Pair.to_stored` lists it, or an empty list if the pair is dropped."""
        stored_pairs = []
        for location, content, _ in documents:
            try:
                if isinstance(content, TextPair):
                    pair = self._encode_texts(content, location)
                else:
                    assert isinstance(content, ConversationPair)
                    pair = self._encode_conversations(content, location)
                self._check_model_has_tokens(pair.sequences)
            except ValueError as error:
                raise ValueError(f"{location}: {error}") from None
            kept = self._fit_pair(pair, location)
            stored_pairs.append([] if kept is None else kept.to_stored())
        return stored_pairs

    def _encode_texts(self, content: TextPair, location: str) -> Pair:
        """Tokenise each side with its prompt, as TRL does, and label all after the tokens that all three share."""
        if self._tokenizer.chat_template and not content.is_prompt_implicit:
            self._report.note(
                "A prompt and answers that are strings are joined without the chat template. To learn them as a chat, "
                "name the prompt's column: --column user=prompt"
            )
        prompt = content.prompt
        prompt_ids, *sides = self._tokenise([prompt, prompt + content.chosen, prompt + content.rejected])
        num_shared = common_prefix_length([prompt_ids, *sides])
        if num_shared < len(prompt_ids) and not content.is_prompt_implicit:
            self._report.count("Kept, a token spans the end of the prompt, and is scored with the answer", location)
        chosen, rejected = (
            make_example(token_ids, labels=[IGNORED_LABEL] * num_shared + token_ids[num_shared:])
            for token_ids in map(self._with_end_token, sides)
        )
        return Pair([chosen], [rejected])

    def _encode_conversations(self, content: ConversationPair, location: str) -> Pair:
        """Label the assistant's turns that the sides do not share, and as TRL does, what closes the conversation."""
        both_sides = content.chosen._replace(messages=content.chosen.messages + content.rejected.messages)
        self._check_conversation(both_sides, location)
        pair = Pair(*map(self._conversation_examples, content))
        closings = [self._find_closing(conversation, side) for conversation, side in zip(content, pair, strict=True)]
        if all(closings):  # or one side would pay for tokens that the other is spared
            for side, closing in zip(pair, closings, strict=True):
                token_ids, labels, _ = side[-1]
                side[-1] = make_example([*token_ids, *closing], labels=[*labels, *closing])
        return pair

    def _find_closing(self, conversation: Conversation, examples: list[Example]) -> list[int]:
        """Return the tokens that the template writes after the end token of the last turn, such as a line break."""
        last_message = conversation.messages[-1]
        if not examples or last_message["role"] != "assistant" or last_message.get("weight") == 0:
            return []
        text = render_prompt(
            self._tokenizer,
            conversation.messages,
            tools=conversation.tools,
            template_kwargs={**(conversation.template_kwargs or {}), "add_generation_prompt": False},
        )
        finished_ids = self._tokenizer.encode(text, add_special_tokens=False, verbose=False)
        learnt_ids = examples[-1].token_ids.tolist()
        return finished_ids[len(learnt_ids) :] if finished_ids[: len(learnt_ids)] == learnt_ids else []

    def _fit_pair(self, pair: Pair, location: str) -> Pair | None:
        """Return the pair cut to `seq_len`, or None if that leaves nothing to compare."""
        report = self._report
        if not all(any(example.num_targets for example in side) for side in pair):
            report.count("Dropped, a side has no token to learn", location)
            return None
        if pair.has_equal_sides:
            report.count(SAME_SIDES, location)
            return None

        report.longest = max(report.longest, *(len(example.token_ids) for example in pair.sequences))
        kept = pair.cut(self._seq_len)
        is_cut = kept.num_targets < pair.num_targets
        if is_cut and (not all(kept) or kept.has_equal_sides):
            reason = "the sides differ only" if all(kept) else "an answer lies"
            report.count(f"Dropped, {reason} beyond seq_len={self._seq_len}", location)
            report.num_lost_targets += pair.num_targets
            return None
        if is_cut:
            report.count(f"Cut, an answer ends beyond seq_len={self._seq_len}", location)
        report.num_examples += 1
        report.num_tokens += kept.num_tokens
        report.num_targets += kept.num_targets
        report.num_lost_targets += pair.num_targets - kept.num_targets
        return kept
