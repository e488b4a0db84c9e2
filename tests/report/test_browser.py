import shutil
from contextlib import ExitStack, contextmanager
from decimal import Decimal

import pytest
from playwright.sync_api import expect, sync_playwright

from bladenet.cli.report import serve_live_report
from bladenet.report import live
from bladenet.report.request import ExchangeRate
from tests.report.pages import HOSTILE_NAMES, render_page
from tests.support.runs import run_toy_task
from tests.support.toy import ToyTask

PHONE_WIDTH, LAPTOP_WIDTH = 375, 1280
TIMEOUT_MS = 120_000  # It only ends a test that has hung.


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("there is no chromium on PATH")
    with sync_playwright() as playwright:
        # Playwright itself turns off Chromium's background networking.
        yield playwright.chromium.launch(
            executable_path=program, args=["--disable-gpu", "--disable-quic"]
        )


@contextmanager
def open_page(browser, url):
    """Yield the tab and its console errors. Assert that it requests only `url`."""
    with browser.new_page() as tab:
        browser_errors, requested_urls = [], set()
        for event in ("console", "pageerror", "dialog"):
            tab.on(event, lambda message: browser_errors.append(message))
        tab.on("request", lambda request: requested_urls.add(request.url))
        tab.goto(url, timeout=TIMEOUT_MS)
        yield tab, browser_errors
        assert requested_urls == {url}


def assert_no_overflow(tab):
    tab.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
    for width in (PHONE_WIDTH, 768, LAPTOP_WIDTH):
        tab.set_viewport_size({"width": width, "height": 800})
        assert tab.evaluate("document.documentElement.scrollWidth") == width
        overflow_query = (
            "[...document.querySelectorAll('section')].filter(s => s.scrollWidth > s.clientWidth)"
        )
        assert tab.evaluate(f"{overflow_query}.map(s => s.id)") == []


def test_hostile_names_are_escaped_and_the_page_does_not_overflow(browser, farm_run, tmp_path):
    (file := tmp_path / "page.html").write_text(
        render_page(farm_run, rate=ExchangeRate("<b>€", Decimal(9)))
    )
    with open_page(browser, file.as_uri()) as (tab, browser_errors):
        assert_no_overflow(tab)
        for selector in ("#alarms summary bdi", ".grid > :not(.heights) bdi", "#pay bdi"):
            assert sorted(tab.locator(selector).all_text_contents()) == sorted(HOSTILE_NAMES)
        for name in HOSTILE_NAMES:
            assert tab.get_by_role("img", name=f"Power curve of {name}").is_visible()
        assert not tab.locator("img, script, svg svg, svg > :not(path), b b").count()
        assert "<b>€" in tab.locator("#pay").inner_text()
        assert not browser_errors


def test_a_large_run_does_not_overflow_and_reports_truncation(browser, tmp_path):
    run_toy_task(tmp_path, ToyTask([20] * 34), rounds=41, roles="2/1/31")
    page = render_page(tmp_path, rate=ExchangeRate("IDR", Decimal(5 * 10**7)))
    (tmp_path / "page.html").write_text(page)
    with open_page(browser, (tmp_path / "page.html").as_uri()) as (tab, browser_errors):
        assert_no_overflow(tab)
        assert "first 32 of 34 members" in tab.locator("#roles").inner_text()
        assert tab.locator(".grid > :not(.heights) i").count() == 32 * 40
        assert tab.locator("#pay bdi").count() == 34
        assert not browser_errors


def test_a_live_page_refreshes_and_shows_when_its_server_stops(
    browser, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr(live, "COOLDOWN_FACTOR", 0)
    run_toy_task(tmp_path / "made", rounds=2)
    (tmp_path / "made" / "summary.json").unlink()
    with ExitStack() as server:
        server.enter_context(serve_live_report(tmp_path / "run", {}, serve=True, port=0))
        url = next(word for word in capsys.readouterr().out.split() if word.startswith("http"))
        with open_page(browser, url) as (tab, browser_errors):
            assert "holds no run" in tab.locator("main").inner_text()
            (tmp_path / "made").rename(tmp_path / "run")
            expect(tab.locator("main")).to_contain_text("2 of 2 rounds", timeout=TIMEOUT_MS)
            assert_no_overflow(tab)
            assert not browser_errors and tab.locator("#stopped").is_hidden()
            server.close()
            expect(tab.locator("#stopped")).to_be_visible(timeout=TIMEOUT_MS)
            assert "2 of 2 rounds" in tab.locator("main").inner_text()
