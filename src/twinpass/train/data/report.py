"""The account of a dataset: what was read, and all that was cut, dropped or not used."""

from collections import Counter

BLANK = "Skipped, blank"
HAS_OWN_SYSTEM = "Not used, --system beside a record's own system prompt"
UNKNOWN_ROLE = "Not learnt, messages with the unknown role"
_MAX_LISTED = 5  # names in a line
_MAX_KINDS = 50  # of omission, since data can have any number of column names and roles


class DataReport:
    """Counts that the readers add to, and that `lines` puts into words."""

    def __init__(self) -> None:
        self.records_by_origin: Counter[str] = Counter()  # by file or dataset
        self.records_by_shape: Counter[str] = Counter()
        self.num_examples = 0
        self.num_tokens = 0
        self.num_targets = 0  # tokens that have a loss
        self.num_lost_targets = 0  # tokens that would have a loss, but lie beyond the end of a row
        self.longest = 0  # of the examples that cannot be split over rows, before any cut
        self.notes: list[str] = []
        self._omissions: Counter[str] = Counter()
        self._first_locations: dict[str, str] = {}

    def count(self, omission: str, location: str) -> None:
        """Count one case of an omission, such as "Skipped, blank", and remember where the first was."""
        if omission not in self._omissions and len(self._omissions) >= _MAX_KINDS:
            if omission.startswith("Not used"):
                omission = "Not used, further fields"
            elif omission.startswith(UNKNOWN_ROLE):
                omission = "Not learnt, messages with further unknown roles"
        self._omissions[omission] += 1
        self._first_locations.setdefault(omission, location)

    def note(self, sentence: str) -> None:
        """Add a sentence to the report, unless it is there."""
        if sentence not in self.notes:
            self.notes.append(sentence)

    def omissions(self) -> list[str]:
        """Return a line for each kind of omission, with its count and its first place."""
        lines = [
            f"{omission}: {count:,} (first at {self._first_locations[omission]})"
            for omission, count in self._omissions.items()
        ]
        if self.num_lost_targets:
            lines.append(
                f"That loses {counted(self.num_lost_targets, 'token')} of answers; seq_len={self.longest} keeps all."
            )
        return lines

    def warnings(self) -> list[str]:
        """Return the omissions and the notes, except for blank records, with which nothing is lost."""
        return [line for line in (*self.omissions(), *self.notes) if not line.startswith(BLANK)]

    def records_line(self) -> str:
        """Return the line that says how many records were read, from where, and in which shapes."""
        shapes = ", ".join(f"{count:,} {shape}" for shape, count in self.records_by_shape.items())
        origins = listed(list(self.records_by_origin))
        totals = f"Read {counted(self.records_by_origin.total(), 'record')} from {origins}"
        return f"{totals} ({shapes})." if shapes else f"{totals}."

    def lines(self) -> list[str]:
        """Return the whole report."""
        tokens = (
            f"{counted(self.num_examples, 'example')} with {counted(self.num_tokens, 'token')}, "
            f"of which {self.num_targets:,} are learnt."
        )
        return [self.records_line(), tokens, *self.omissions(), *self.notes]


def counted(count: int, noun: str) -> str:
    """Return "1 record" or "2 records"."""
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def listed(names: list[str]) -> str:
    """Return the first few names, and how many more there are."""
    num_more = len(names) - _MAX_LISTED
    return (", ".join(names[:_MAX_LISTED]) or "nothing") + (f" and {num_more:,} more" if num_more > 0 else "")
