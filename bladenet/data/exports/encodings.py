"""Detects the encoding of text."""

import chardet

# Each extra candidate makes misdetection likelier. The `encoding` setting can name any codec.
ENCODINGS = (
    "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be",
    "cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "gb18030", "cp932",
)  # fmt: skip
CELL_NORMALISATION = bytes.maketrans(b"123456789;\t", b"000000000,,")


def detect_encoding(content: bytes) -> str:
    """Return the name of the codec for `content`, a whole text or its first lines."""
    # chardet's statistics assume prose; numbers and repetition would distort them.
    lines = dict.fromkeys(content.translate(CELL_NORMALISATION).split(b"\n"))
    cells = dict.fromkeys(b",".join(lines).split(b","))
    sample = b",".join(cell for cell in cells if not cell.isascii() or b"\0" in cell)
    return chardet.detect(sample, include_encodings=ENCODINGS)["encoding"] or "utf-8"
