from http.client import HTTPConnection

import pytest
from prometheus_client.parser import text_string_to_metric_families

from bladenet.node.monitoring.monitor import Monitor
from bladenet.node.monitoring.web_server import serve_pages


@pytest.fixture(scope="module")
def http_get():
    monitor = Monitor()
    monitor.health = {"ok": True, "height": 7}

    def send_request(path, host="localhost"):
        connection = HTTPConnection("127.0.0.1", port)
        connection.request("GET", path, headers={"Host": host})
        with connection.getresponse() as response:
            return response.status, response.headers["Content-Type"], response.read().decode()

    with serve_pages("127.0.0.1:0", monitor.pages) as port:
        yield send_request


@pytest.mark.parametrize("path", ["/health", "/metrics"])
def test_non_loopback_host_header_is_forbidden(http_get, path):
    for host in ("site.example:7446", "127.0.0.1.site.example", "localhost.site.example", "[", ""):
        assert http_get(path, host)[0] == 403
    for host in ("localhost:7446", "LOCALHOST", "127.0.0.1:7446", "[::1]:7446"):
        assert http_get(path, host)[0] == 200


def test_metrics_use_the_prometheus_text_format(http_get):
    _, kind, text = http_get("/metrics")
    assert kind.startswith("text/plain; version=0.0.4")
    families = {family.name: family for family in text_string_to_metric_families(text)}
    assert families["bladenet_height"].samples[0].value == 7
