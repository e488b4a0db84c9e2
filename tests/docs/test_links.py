"""Everything that a page references exists: pages, headings, files, commands and settings."""

import re
from urllib.parse import unquote, urlsplit

import pytest
from typer.main import get_command

from bladenet.cli.main import app
from bladenet.settings import Settings, flatten_settings
from tests.support.pages import MANUAL, PAGES, ROOT, MarkdownPage, get_page_name

SOURCE_DIRECTORIES = ("bladenet", "contracts", "deploy", "docs", "examples", "scripts", "tests")
SOURCE_PATH = re.compile(rf"(?<![\w./~-])(?:{'|'.join(SOURCE_DIRECTORIES)})/[\w./-]*\w")
FENCES = re.compile(r'(sh|python)( untested)?|\w+ title=".+"|text|json|toml|csv|yaml|mermaid')
BLADENET = get_command(app)
SETTINGS = {*flatten_settings(Settings()), "key", "KEY"}

parametrize_pages = pytest.mark.parametrize("path", PAGES, ids=get_page_name)


def is_valid_link(link, path):
    parts = urlsplit(link)
    if parts.scheme:
        return True
    target = path.parent / unquote(parts.path) if parts.path else path
    return target.exists() and (
        not parts.fragment or parts.fragment in MarkdownPage(target).get_anchors()
    )


def find_unknown_words(line):
    """Yield each unknown command, option or setting in the `bladenet` calls in `line`."""
    for call in re.findall(r"(?:^|[\s/;&(])bladenet +([a-z][^#|;&]*)", line):
        command, words = BLADENET, call.split()
        while words and hasattr(command, "commands") and words[0].isalpha():
            if (name := words.pop(0)) not in command.commands:
                yield name
                break
            command = command.commands[name]
        options = {
            name
            for parameter in command.params
            for name in (*parameter.opts, *parameter.secondary_opts)
        }
        yield from {*re.findall(r"(?<!\S)--[\w-]+", call)} - options - {"--help"}
    for key in re.findall(r"--(?:set|sweep) ['\"]?([\w.]+)=", line):
        if key not in SETTINGS and not key.startswith(("columns.", "units.")):
            yield key


def get_code_lines(page):
    shell = [block for block in page.blocks if block.kind.split()[:1] == ["sh"]]
    return [*page.code_spans, *(line for block in shell for line in block.get_commands())]


@parametrize_pages
def test_link_targets_exist(path):
    assert not [link for link in MarkdownPage(path).links if not is_valid_link(link, path)]


@parametrize_pages
def test_referenced_files_exist(path):
    code = "\n".join(get_code_lines(MarkdownPage(path)))
    modules = (f"scripts/{name}.py" for name in re.findall(r"-m scripts\.(\w+)", code))
    assert not [x for x in (*SOURCE_PATH.findall(code), *modules) if not (ROOT / x).exists()]


@parametrize_pages
def test_referenced_commands_options_and_settings_exist(path):
    assert not [
        (word, line)
        for line in get_code_lines(MarkdownPage(path))
        for word in find_unknown_words(line)
    ]


@parametrize_pages
def test_every_code_fence_has_a_known_language(path):
    assert not [block for block in MarkdownPage(path).blocks if not FENCES.fullmatch(block.kind)]


def test_the_checks_detect_unknown_words_and_broken_links():
    line = "bladenet data check x --json --jsno --set step=1 --set steps=1; bladenet node jion"
    assert [*find_unknown_words(line)] == ["--jsno", "jion", "step"]
    links = ("docs/reference.md#nodetoml", "docs/reference.md#node", "docs/none.md")
    assert [is_valid_link(link, ROOT / "README.md") for link in links] == [True, False, False]


def test_the_readme_links_to_every_page():
    linked = {ROOT / link for link in MarkdownPage(ROOT / "README.md").links}
    assert not [page for page in MANUAL[1:] if page not in linked]


def test_pages_referenced_in_the_code_exist():
    files = [
        source_path for name in SOURCE_DIRECTORIES for source_path in (ROOT / name).glob("**/*.py")
    ]
    files += [*ROOT.glob("contracts/*.sol"), *ROOT.glob("bladenet/report/templates/*")]
    files += [source_path for source_path in ROOT.glob("deploy/*") if source_path.is_file()]
    broken = [
        (get_page_name(file), link)
        for file in files
        if file.parent != ROOT / "tests" / "docs"
        for link in re.findall(r"\bdocs/[\w-]+\.md(?:#[\w-]+)?", file.read_text())
        if not is_valid_link(link, ROOT / "README.md")
    ]
    assert not broken
