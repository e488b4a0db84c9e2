"""Parses a column of cells into numbers, labels or names, and rejects ambiguous values."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping

import polars as pl

from bladenet.errors import BadInput

MISSING_VALUE_WORDS = (
    "", "na", "n/a", "n.a.", "nan", "nat", "null", "none", "-", "--", "---", "\u2013", "\u2014",
    "?", "\\n", "bad", "no data", "missing", "#n/a", "#nv", "#div/0!", "#value!", "#num!",
    "#ref!",
)  # fmt: skip
FLAG_WORDS = {
    **dict.fromkeys(("true", "yes", "on", "wahr", "ja", "vrai", "oui"), "1"),
    **dict.fromkeys(("false", "no", "off", "falsch", "nein", "faux", "non"), "0"),
}
STATE_WORDS = {
    **dict.fromkeys(("y", "ice", "iced", "icing"), "1"),
    **dict.fromkeys(("n", "normal", "ok", "clear", "no ice", "no_ice", "ice-free"), "0"),
    **dict.fromkeys(("unknown", "invalid", "unlabelled", "unlabeled"), "nan"),
    **dict.fromkeys(("bad input", "i/o timeout", "comm fail", "nv"), "nan"),
}
# Ratio of the cells that imply one decimal mark to those that imply the other.
DECISIVE_VOTE_MARGIN = 25
# Number patterns by decimal mark. The other mark may group thousands.
NUMBER_PATTERNS = {
    ".": re.compile(r"^[-+]?([1-9]\d{0,2}(,\d{3})+|\d*)(\.\d*)?([eE][-+]?\d+)?$"),
    ",": re.compile(r"^[-+]?([1-9]\d{0,2}(\.\d{3})+|\d*)(,\d*)?([eE][-+]?\d+)?$"),
}
# A historian's markers of a missing value: `Bad Input`, `[-11059] No Good Data`, `1.#QNAN`.
STATE_TEXT_PATTERN = r"^\D*$|^\[-?\d+\] ?\p{L}|^-?1[.,]#"
UNLABELLED_CODES = (-1, -99, -999, -9999)


class InvalidCellError(BadInput):
    """The cell at `row` of a column is not `expected`. Callers can remap `row` to the file's."""

    def __init__(self, column: pl.Series, row: int, expected: str) -> None:
        self.row, self.expected = row, expected
        cell = str(column[row])[:60]
        super().__init__(
            f"column '{column.name}': {cell!r} in data row {row + 1} is not {expected}"
        )

    def copy_with_row(self, row: int) -> BadInput:
        """Return the same error, reported for the zero-based data row `row`."""
        return BadInput(
            str(self).replace(f"in data row {self.row + 1} ", f"in data row {row + 1} ")
        )


def normalize_text(column: pl.Series) -> pl.Series:
    """Return `column` as stripped lower-case text, with null for missing values."""
    text = column.cast(pl.String).str.strip_chars().str.to_lowercase()
    return text.set(text.is_in(MISSING_VALUE_WORDS).fill_null(False), None)


def is_text_only(column: pl.Series) -> bool:
    """Return whether `column` has text but no number or flag."""
    text = normalize_text(column).drop_nulls()
    is_reading = text.str.contains(rf"\d|^({'|'.join(FLAG_WORDS)}|[-+]?inf(inity)?)$")
    return len(text) > 0 and not is_reading.any()


def normalize_names(column: pl.Series) -> pl.Series:
    """Return `column` as text without invisible differences, such as no-break spaces."""
    text = column.cast(pl.String).str.normalize("NFKC").str.replace_all(r"[\s\p{C}]+", " ")
    return text.str.strip_chars().str.replace(r"^(\d+)\.0$", "$1").replace("", None)


def normalize_codes(column: pl.Series) -> pl.Series:
    """Return `column` in the form in which codes are compared: `Ice stop.` is `ice stop`."""
    return normalize_names(normalize_text(column).str.strip_chars_end(".!"))


def detect_decimal_separator(cells: Iterable[str]) -> str | None:
    """Return the separator that most `cells` use unambiguously, like `1,5` but not `1,500`."""
    votes = dict.fromkeys(NUMBER_PATTERNS, 0)
    for cell in cells:
        matching_separators = [
            decimal_separator
            for decimal_separator, pattern in NUMBER_PATTERNS.items()
            if pattern.match(cell)
        ]
        if len(matching_separators) == 1:
            votes[matching_separators[0]] += 1
            if max(votes.values()) - min(votes.values()) == DECISIVE_VOTE_MARGIN:
                break
    return max(votes, key=votes.__getitem__) if any(votes.values()) else None


def parse_numbers(
    rows: pl.DataFrame,
    decimal_separators: Mapping[str, str | None],
    measured_columns: Collection[str] = (),
    states: Counter[tuple[str, str]] | None = None,
) -> pl.DataFrame:
    """Parse the columns of `rows` named in `decimal_separators` as floats, with null if missing.

    A separator is None if it is unknown. In `measured_columns`, `off` is a state and not 0. If
    `states` is given, a word in place of a number becomes null, and is counted there by column and
    word.
    """
    commas = pl.selectors.by_name(
        [name for name in decimal_separators if decimal_separators[name] == ","]
    )
    dots = rows.select((commas & pl.selectors.string()).str.join().str.contains(".", literal=True))
    dotted = {column.name for column in dots if column.any()}
    result = rows.select(
        _parse_plain_numbers(rows[name], decimal_separators[name], name in dotted)
        for name in decimal_separators
    )
    for name, decimal_separator in decimal_separators.items():
        if result[name].null_count() > rows[name].null_count():
            unparsed_rows = (result[name].is_null() & rows[name].is_not_null()).arg_true()
            try:
                text = rows[name].gather(unparsed_rows)
                if states is not None:
                    text = _remove_states(text, name in measured_columns, states)
                parsed = _parse_formatted_numbers(text, decimal_separator)
            except InvalidCellError as error:
                raise InvalidCellError(
                    rows[name], unparsed_rows[error.row], error.expected
                ) from None
            result = result.with_columns(result[name].scatter(unparsed_rows, parsed))
    return result


def _remove_states(
    column: pl.Series, is_measured: bool, states: Counter[tuple[str, str]]
) -> pl.Series:
    """Return `column` with null for each state word, and count those in `states`."""
    text = normalize_text(column)
    is_state = text.str.contains(STATE_TEXT_PATTERN).fill_null(False)
    if not is_measured:
        is_state &= ~text.is_in(list(FLAG_WORDS)).fill_null(False)
    counts = column.filter(is_state).cast(pl.String).alias("word").value_counts()
    states.update({(column.name, word.strip()): count for word, count in counts.iter_rows()})
    return column.cast(pl.String).set(is_state, None)


def _parse_plain_numbers(
    column: pl.Series, decimal_separator: str | None, has_dots: bool
) -> pl.Expr:
    """Return an expression that parses standard numbers, and gives null for every other cell."""
    cells = pl.col(column.name)
    if column.dtype.is_numeric() or column.dtype in (pl.Boolean, pl.Null):
        return cells.cast(pl.Float32)
    cells = cells.cast(pl.String)
    if decimal_separator == ",":
        if has_dots:
            cells = pl.when(~cells.str.contains(".", literal=True)).then(cells)
        cells = cells.str.replace(",", ".", literal=True)
    return cells.cast(pl.Float64, strict=False).cast(pl.Float32)


def _parse_formatted_numbers(column: pl.Series, decimal_separator: str | None) -> pl.Series:
    """Parse missing-value words, flags, padding and thousands separators."""
    text = normalize_text(column).replace(FLAG_WORDS).str.normalize("NFKC")
    text = text.str.replace_all("[ '\u2019]", "").str.replace("\u2212", "-")
    decimal_separator = decimal_separator or detect_decimal_separator(text.drop_nulls().head(1000))
    if decimal_separator is None and len(
        ambiguous := text.filter(text.str.contains(r"^[-+]?\d+,\d+$"))
    ):
        raise BadInput(
            f"column '{text.name}': the mark in '{ambiguous[0]}' may be decimal or group "
            "thousands; save the file without thousands separators and with decimal points"
        )
    ungrouped = text.str.replace_all("." if decimal_separator == "," else ",", "", literal=True)
    parsed = ungrouped.str.replace(",", ".").cast(pl.Float64, strict=False)
    is_well_formed = (
        text.str.contains(NUMBER_PATTERNS[decimal_separator or "."].pattern) | ~parsed.is_finite()
    )
    is_invalid = text.is_not_null() & ~(is_well_formed & parsed.is_not_null()).fill_null(False)
    for row in is_invalid.arg_true()[:1]:
        raise InvalidCellError(column, row, "a number; correct it, or pass --ignore for the column")
    return parsed.cast(pl.Float32)


def parse_labels(column: pl.Series) -> pl.Series:
    """Parse `column` into 0 or 1, with null where the state is unknown."""
    if column.dtype.is_integer() or column.dtype == pl.String:
        integers = column.cast(pl.Int8, strict=False)
        if integers.null_count() == column.null_count() and integers.is_between(0, 1).all():
            return integers
    distinct_values = column.unique().drop_nulls()
    text = normalize_text(distinct_values).replace(FLAG_WORDS | STATE_WORDS).str.replace(",", ".")
    parsed = text.cast(pl.Float64, strict=False)
    known = parsed.is_in([0.0, 1.0]).fill_null(False)
    unknown = text.is_null() | parsed.is_nan() | parsed.is_in(list(map(float, UNLABELLED_CODES)))
    if len(invalid_values := distinct_values.filter(~known & ~unknown.fill_null(False))):
        row = column.is_in(invalid_values.implode()).arg_true()[0]
        expected = (
            "a label (0, 1 or blank); for a column of codes, pass --set icing_codes=CODE,CODE"
        )
        raise InvalidCellError(column, row, expected)
    if set(parsed.drop_nulls()) == {-1, 1}:
        raise BadInput(f"column '{column.name}': -1 may mean no ice or unknown; write 0 or a blank")
    if not known.any():
        return pl.repeat(None, len(column), dtype=pl.Int8, eager=True).alias(column.name)
    label_values = parsed.filter(known).cast(pl.Int8)
    return column.replace_strict(distinct_values.filter(known), label_values, default=None)
