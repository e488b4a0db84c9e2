"""Collects what the reader recognized and dropped, for `bladenet data check`."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass
class ChannelSource:
    """The columns and units from which a channel was read, which may differ between files."""

    columns: dict[str, None] = field(default_factory=dict)
    units: dict[str, None] = field(default_factory=dict)
    blanked_count: int = 0


@dataclass
class ParseReport:
    """What the reader recognized and dropped. Dictionaries of None serve as ordered sets."""

    file_count: int = 0
    row_count: int = 0
    # In seconds, and formatted as in the file.
    first_time: tuple[float, str | float] | None = None
    last_time: tuple[float, str | float] | None = None
    time_columns: dict[str, None] = field(default_factory=dict)
    has_machine_names: bool = False  # False if the only machine name is a file name.
    # For the columns that the settings name.
    matched_column_names: set[str] = field(default_factory=set)
    is_scaled: bool = False
    power_is_fraction: bool = False  # Power is a fraction of rated power.
    label_source: str | None = None
    sources: dict[str, ChannelSource] = field(default_factory=dict)
    unused_columns: dict[str, str] = field(default_factory=dict)  # The reason by column.
    dropped_rows: Counter[str] = field(default_factory=Counter)  # The row count by reason.
    # Keyed by column and text value.
    state_word_counts: Counter[tuple[str, str]] = field(default_factory=Counter)
    notes: dict[str, None] = field(default_factory=dict)
    notices: dict[str, None] = field(default_factory=dict)  # The notes that every command shows.
    rows_after_events: int = 0  # Unlabelled, because the event list ends before them.

    def add_note(self, text: str) -> None:
        """Add `text` to the notes that `data check` shows, unless it is there already."""
        self.notes[text] = None

    def add_notice(self, text: str) -> None:
        """Add the note `text`, which the records also carry to commands other than `data check`."""
        self.notes[text] = self.notices[text] = None
