"""The repository's Markdown pages, parsed into headings, code blocks and links."""

import re
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = sorted({*MANUAL, *ROOT.glob("*.md"), *ROOT.glob("deploy/*.md")})


@dataclass(frozen=True)
class CodeBlock:
    """`kind` is all that follows the fence, as in `sh untested`."""

    heading: str
    kind: str
    text: str

    def get_commands(self):
        lines = self.text.replace("\\\n", " ").splitlines()
        return [line.strip() for line in lines if line.strip() and line.strip()[0] != "#"]


class MarkdownPage:
    def __init__(self, path):
        self.headings, self.blocks, self.links, self.code_spans = [], [], [], []
        tokens = MarkdownIt("commonmark").enable("table").parse(path.read_text(encoding="utf-8"))
        for before, token in pairwise(tokens):
            parts = token.children or []
            if before.type == "heading_open":
                self.headings.append("".join(part.content for part in parts))
            if token.type == "fence":
                self.blocks.append(CodeBlock(self.headings[-1], token.info.strip(), token.content))
            self.links += filter(None, (p.attrs.get("href", p.attrs.get("src")) for p in parts))
            self.code_spans += [part.content for part in parts if part.type == "code_inline"]

    def get_anchors(self):
        """Return the heading anchors, as GitHub generates them."""
        return {
            re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in self.headings
        }


def get_page_name(path):
    return str(path.relative_to(ROOT))
