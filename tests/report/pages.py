"""Builds report pages, and extracts their sections, text and table rows."""

import html
import re

from bladenet.report.page import build_page
from bladenet.report.request import ReportRequest

HOSTILE_NAMES = (
    '"><img src=x onerror=alert(1)><script>alert(2)',
    "{{ 7*7 }} $\\frac{1}$ &amp; '\N{RIGHT-TO-LEFT OVERRIDE}<svg onload=alert(3)>",
    "W" * 150,
)


def render_page(directory, live=False, **request_fields):
    return build_page(ReportRequest(str(directory), **request_fields), live=live).html.decode()


def extract_section(page, name):
    return re.search(rf'<section id="{name}">(.*?)</section>', page, re.S)[1]


def extract_text(markup):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", "", markup)).split())


def extract_rows(markup):
    cells = (re.findall(r"<td.*?</td>", row, re.S) for row in markup.split("<tr>"))
    return [[*map(extract_text, row)] for row in cells if row]
