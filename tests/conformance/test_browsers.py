"""Which pages may use the server. Each request has the headers that a browser would add."""

import contextlib

import pytest

from command import FIXTURES, attempt
from serving import serve

TINY = FIXTURES / "models/llama"
ASKED = {"prompt": "Once", "max_tokens": 1}
SITE = "https://chat.example.com"
ALLOWED = "Access-Control-Allow-Origin"


@pytest.fixture(scope="module")
def server():
    flags = ["--allow-origin", "https://Chat.example.com:443/", "--allow-host", "proxy.example.com"]
    with serve("--model", TINY, *flags) as running:
        yield running


def post(server, **headers):
    with contextlib.closing(server.start("/v1/completions", ASKED, headers)) as connection:
        response = connection.getresponse()
        return response.status, response.getheader(ALLOWED)


def preflight(server, origin):
    asked = {
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization,x-more",
    }
    with contextlib.closing(server.connect()) as connection:
        connection.request("OPTIONS", "/v1/chat/completions", headers={"Origin": origin, **asked})
        return connection.getresponse()


@pytest.mark.parametrize(
    "origin", ["http://localhost:5173", "http://127.0.0.1", "http://[::1]:3000", "tauri://localhost", SITE]
)
def test_a_local_or_listed_page_is_answered(server, origin):
    response = preflight(server, origin)
    assert (response.status, response.getheader(ALLOWED)) == (200, origin)
    assert response.getheader("Access-Control-Allow-Headers") == "authorization,x-more"
    assert post(server, Origin=origin) == (200, origin)


@pytest.mark.parametrize(
    "origin",
    [
        "null",
        "https://example.com",
        "http://localhost.example.com",
        "http://127.0.0.1.example.com",
        "http://localhost@example.com",
        "http://chat.example.com",
        f"{SITE}:8443",
    ],
)
def test_any_other_page_is_refused(server, origin):
    assert preflight(server, origin).status == 403
    assert post(server, Origin=origin) == (403, None)
    assert "--allow-origin" in server.ask("/v1/models", headers={"Origin": origin})[1]["error"]["message"]


def test_only_local_and_listed_hosts_are_answered(server):
    for host in ("localhost", "LOCALHOST:80", "[::1]:8080", "127.0.0.2:1", "proxy.example.com:443"):
        assert post(server, Host=host)[0] == 200, host
    for host in ("example.com", "localhost.example.com:8080", "0.0.0.0:8080", "example.com@localhost"):
        status, refusal = server.ask("/health", headers={"Host": host})
        assert status == 403 and "--allow-host" in refusal["error"]["message"], host


def test_with_a_key_nothing_is_refused_for_its_page_and_a_preflight_needs_none():
    key = {"Authorization": "Bearer s3cret"}
    with serve("--model", TINY, "--api-key", "s3cret") as server:
        assert post(server, Host="example.com", Origin=SITE, **key) == (200, None)
        assert preflight(server, "http://localhost").getheader(ALLOWED) == "http://localhost"
        assert post(server, Origin="http://localhost") == (401, "http://localhost")


def test_a_star_allows_all():
    with serve("--model", TINY, "--allow-origin", "*", "--allow-host", "*") as server:
        assert post(server, Host="example.com", Origin=SITE) == (200, SITE)


@pytest.mark.parametrize(
    ("flag", "value"),
    [("--allow-origin", "example.com"), ("--allow-origin", f"{SITE}/a"), ("--allow-host", SITE)],
)
def test_a_value_that_could_never_match_is_refused(flag, value):
    finished = attempt("serve", flag, value)
    assert finished.returncode == 2 and "such as" in finished.stderr
