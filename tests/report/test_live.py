import re
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from urllib.parse import urlsplit

import psutil
import pytest

from bladenet.errors import BadInput
from bladenet.report import live
from bladenet.report.builder import PageBuilder
from bladenet.report.live import LivePage
from bladenet.report.request import ReportRequest
from tests.report.pages import extract_text
from tests.support.runs import build_command, run_toy_task


def fetch_page(url, host=None):
    parts = urlsplit(url)
    connection = HTTPConnection(parts.netloc, timeout=120)
    connection.request("GET", parts.path, headers={"Host": host or parts.netloc})
    with connection.getresponse() as reply:
        return reply.status, reply.read().decode()


@pytest.fixture
def builds(monkeypatch):
    """Replaces page builds with a stub, and records each call."""
    calls = []
    monkeypatch.setattr(live, "MIN_COOLDOWN_SECONDS", 0)
    monkeypatch.setattr(PageBuilder, "start", lambda _: None)
    monkeypatch.setattr(
        PageBuilder, "build_html", lambda _: calls.append(1) or b"page %d" % len(calls)
    )
    return calls


def test_a_page_is_built_once_per_change_and_not_during_the_cooldown(tmp_path, builds, monkeypatch):
    (tmp_path / "run.json").touch()
    monkeypatch.setattr(live, "COOLDOWN_FACTOR", 0)
    with LivePage(ReportRequest(str(tmp_path))) as page, ThreadPoolExecutor(8) as readers:
        assert not builds
        assert set(readers.map(lambda _: page.get_html(), range(200))) == {b"page 1"}
        monkeypatch.setattr(live, "COOLDOWN_FACTOR", 10**12)
        (tmp_path / "ledger.sqlite").touch()
        assert page.get_html() == b"page 2"
        (tmp_path / "summary.json").touch()
        assert page.get_html() == b"page 2"


def test_only_loopback_names_and_clients_get_the_page(tmp_path, builds):
    with LivePage(ReportRequest(str(tmp_path))) as page, page.serve_on_loopback(0) as url:
        for host in ("evil.example", "localhost.evil.example:80", "127.0.0.1.example"):
            assert fetch_page(url, host)[0] == 403
        assert (
            page.handle_request(None, "127.0.0.1")[0]
            == page.handle_request("localhost", "192.0.2.1")[0]
            == 403
        )
        assert not builds
        for host in (None, "LocalHost:9000", "[::1]"):
            assert fetch_page(url, host) == (200, "page 1")
        assert fetch_page(f"{url}run.json")[0] == 404
        with (
            pytest.raises(BadInput, match="cannot serve"),
            page.serve_on_loopback(urlsplit(url).port),
        ):
            pass


def test_the_command_serves_an_unfinished_run_until_it_is_stopped(tmp_path):
    run_toy_task(tmp_path, rounds=2)
    (tmp_path / "summary.json").unlink()
    arguments = build_command("report", tmp_path, "--serve", "--rate", 2, "--currency", "CHF")
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True) as server:
        try:
            _, page = fetch_page(re.search(r"http\S+", server.stdout.readline())[0])
            (builder,) = psutil.Process(server.pid).children()
        finally:
            server.terminate()
    assert "2 of 2 rounds" in extract_text(page) and "CHF" in page
    assert server.returncode == 128 + signal.SIGTERM and not builder.is_running()
