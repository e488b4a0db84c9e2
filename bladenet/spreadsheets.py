"""Guards CSV output against spreadsheet formula injection."""

_FORMULA_PREFIXES = tuple("=+-@＝＋－＠")


def escape_formula(cell: str) -> str:
    """Prefix `cell` with an apostrophe if a spreadsheet would evaluate it as a formula."""
    return f"'{cell}" if cell.lstrip().startswith(_FORMULA_PREFIXES) else cell
