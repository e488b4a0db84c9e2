"""Matches the turbine names of an event list to the names of records."""

import re
from collections.abc import Sequence

from bladenet.data.exports.tables import normalize_column_name
from bladenet.data.vocabulary import parse_name

GENERIC_MEANINGS = {"turbine", "asset", "name", "wind"}


def match_turbine_names(
    listed_names: Sequence[str], record_names: Sequence[str]
) -> dict[str, str | None]:
    """Return for each of `listed_names` the one of `record_names` that it means, or None.

    `T01` is `t1` and `turbine_01`. It is also `North 1`, unless another site has that number.
    """
    matches = {name: _match_spelling(name, record_names) for name in listed_names}
    rivals_by_number: dict[str, list[str]] = {}
    for name in listed_names:
        rivals_by_number.setdefault(_get_numbers(name), []).append(name)
    for name in listed_names:
        if matches[name] is None:
            rivals = rivals_by_number[_get_numbers(name)]
            matches[name] = _match_number(name, rivals, record_names)
    if len(listed_names) == len(record_names) == 1:
        # The name of a single file need not be a turbine name.
        names = (listed_names[0], record_names[0])
        has_site_words = all(max(map(len, _get_site_words(name)), default=0) > 1 for name in names)
        if not all(map(_get_numbers, names)) and not (
            has_site_words and _have_different_sites(*names)
        ):
            matches[listed_names[0]] = record_names[0]
    return matches


def _match_spelling(name: str, record_names: Sequence[str]) -> str | None:
    if name in record_names:
        return name
    spelling = _normalise_name(name)
    candidates = [other for other in record_names if _normalise_name(other) == spelling]
    return candidates[0] if spelling and len(candidates) == 1 else None


def _match_number(name: str, rivals: Sequence[str], record_names: Sequence[str]) -> str | None:
    """Return the one record with the number of `name`. `rivals` are listed with that number."""
    numbers = _get_numbers(name)
    candidates = [
        other
        for other in record_names
        if _get_numbers(other) == numbers and not _have_different_sites(name, other)
    ]
    if not numbers or len(candidates) != 1:
        return None
    site_words, record_site_words = _get_site_words(name), _get_site_words(candidates[0])
    if site_words == record_site_words or site_words & record_site_words:
        return candidates[0]
    # Only one side names a site, so the number must be unique in the list.
    return candidates[0] if all(_get_site_words(rival) == site_words for rival in rivals) else None


def _have_different_sites(first_name: str, second_name: str) -> bool:
    first, second = _get_site_words(first_name), _get_site_words(second_name)
    return not (first <= second or second <= first)


def _get_site_words(name: str) -> set[str]:
    """Return the words of `name` that tell one site or row of turbines from another."""
    words = set(re.findall(r"[^\W\d_]+", name.casefold())) - {"t"}
    return {
        word
        for word in words
        if len(word) == 1
        or parse_name(word).unknown
        or not parse_name(word).meanings <= GENERIC_MEANINGS
    }


def _normalise_name(name: str) -> str:
    return re.sub(r"(?<!\d)0+(?=\d)|_", "", normalize_column_name(name))


def _get_numbers(name: str) -> str:
    return " ".join(number.lstrip("0") or "0" for number in re.findall(r"\d+", name))
