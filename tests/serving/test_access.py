"""Who may use the server: the address, the Host header and the key."""

import socket

import pytest

from bertsmith.cli import main
from tests.serving.servers import serve

BODY = '{"inputs": "cat"}'


def test_on_loopback_the_host_header_must_name_this_machine(client):
    for host in ("localhost", "LOCALHOST:9000", "127.0.0.1:80", "127.8.0.1", "[::1]:8080"):
        assert client.send("/predict", BODY, Host=host).status == 200, host
    others = (
        "other.test",
        "localhost.other.test",
        "127.0.0.1.other.test:80",
        "localhost:80@other.test",
        "",
        "[::1",
        "é",
    )
    for host in others:
        for path, body in (("/predict", BODY), ("/", None), ("/metrics", None), ("/info", None)):
            assert client.send(path, body, Host=host).error == (403, "Unauthorized"), host


def test_another_page_can_neither_post_a_form_nor_read_an_answer(client):
    for kind in ("text/plain", "application/x-www-form-urlencoded", "text/plain; application/json"):
        assert client.send("/predict", BODY, Content_Type=kind).status == 415
    response = client.send("/predict", BODY, Content_Type="Application/JSON; charset=utf-8", Origin="http://other.test")
    assert response.status == 200 and "Access-Control-Allow-Origin" not in response.headers


def test_a_key_guards_all_that_tells_of_the_model(models, monkeypatch):
    monkeypatch.setenv("BERTSMITH_API_KEY", "secret\n")  # as from a file
    with serve(models("classification")) as client:
        for path, body in (("/predict", BODY), ("/", BODY), ("/info", None), ("/metrics", None)):
            assert client.send(path, body).error == (401, "Unauthorized")
            for wrong in ("secret", "Bearer", "Bearer secre", "Bearer secrets", "Basic secret", "Bearer sécret"):
                assert client.send(path, body, Authorization=wrong).headers["WWW-Authenticate"] == "Bearer"
            assert client.send(path, body, Authorization="bearer secret").status == 200
        for path in ("/health", "/", "/docs", "/openapi.json", "/static/index.js"):
            response = client.send(path)
            assert response.status == 200 and "animal" not in str(response.body)


@pytest.mark.parametrize("key", [None, " "])
@pytest.mark.parametrize("host", ["0.0.0.0", "::", "[::]", "0"])
def test_another_address_is_not_opened_without_a_key(monkeypatch, capsys, host, key):
    monkeypatch.delattr(socket, "create_server")
    if key:
        monkeypatch.setenv("BERTSMITH_API_KEY", key)
    assert main(["serve", "model", "--host", host]) == 2
    assert "Set BERTSMITH_API_KEY" in capsys.readouterr().err


def test_behind_a_key_another_address_takes_any_host_header(models, monkeypatch):
    """The server is told that it has every address, and is given a port of loopback."""
    create_server = socket.create_server
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: create_server(("127.0.0.1", 0)))
    monkeypatch.setenv("BERTSMITH_API_KEY", "secret")
    with serve(models("classification"), host="0.0.0.0") as client:
        assert client.send("/predict", BODY, Host="models.test").status == 401
        assert client.send("/predict", BODY, Host="models.test", Authorization="Bearer secret").status == 200


def test_a_port_in_use_is_named(client, models, capsys):
    port = client.url.rpartition(":")[2]
    assert main(["serve", str(models("classification")), "--port", port]) == 2
    assert f"port {port}: Address already in use. Check" in capsys.readouterr().err
