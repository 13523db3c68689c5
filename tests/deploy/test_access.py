"""Tokens, directly and behind a proxy."""

import asyncio
import os
import shutil
from contextlib import ExitStack

import httpx
import pytest
from fastapi import WebSocket
from playwright.sync_api import expect, sync_playwright
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from monitor.api.server import Server
from tests.alerts.support import break_run, healthy_run
from tests.deploy.support import daemon, free_port, moved, steadyrun
from tests.support import TOKEN, Live, Sender, setup_record, wait_for
from trainer_agent.delivery.client import Client
from trainer_agent.errors import SteadyrunError

NGINX = """
daemon off; pid nginx.pid; error_log stderr; {user}
events {{}}
http {{
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
    access_log off;
    server {{ listen 127.0.0.1:{port}; include steadyrun.conf; }}
}}
"""
behind_nginx = [pytest.param(each, marks=pytest.mark.services) for each in ("nginx", "nginx stripping the prefix")]


@pytest.fixture(params=["direct", *behind_nginx])
def site(request, database_url, tmp_path):
    """A collector under a path prefix; `public` is where people reach it."""
    port = free_port()
    live = Live(database_url, public_url=f"http://127.0.0.1:{port}/steadyrun/")
    live.port, live.public = port if request.param == "direct" else 0, live.public_url.rstrip("/")
    with ExitStack() as stack:
        stack.enter_context(live)
        if request.param != "direct":
            upstream = live.url + ("/" if "stripping" in request.param else "")
            moved("deploy/nginx/steadyrun.conf", tmp_path / "steadyrun.conf", **{"http://127.0.0.1:8750": upstream})
            (tmp_path / "nginx.conf").write_text(NGINX.format(port=port, user="" if os.geteuid() else "user root;"))
            command = ["/usr/sbin/nginx", "-e", "stderr", "-p", tmp_path, "-c", "nginx.conf"]
            stack.enter_context(daemon(command, f"{live.public}/healthz"))
        yield live


def browser(site, token=None):
    client = httpx.Client(base_url=site.public, trust_env=False, verify=False)
    if token:
        assert client.get("/ui/", params={"token": token}).status_code == 303
    return client


def open_socket(site, token, origin=None):
    """To a route that only ticks, so that what is tested is the guard in front of every websocket."""

    async def tick(socket: WebSocket):
        await socket.accept()
        listening = asyncio.create_task(socket.receive())
        while not listening.done():
            await socket.send_text("tick")
            await asyncio.sleep(0.02)

    site.server._server.config.app.add_api_websocket_route("/ticks", tick)
    cookies = "; ".join(f"{name}={value}" for name, value in browser(site, token).cookies.items())
    url = f"{site.public.replace('http', 'ws')}/ticks"
    origin = origin or site.public.removesuffix("/steadyrun")
    return connect(url, origin=origin, additional_headers={"Cookie": cookies}, proxy=None)


def test_each_role_does_only_its_own(site):
    healthy_run(site)
    requests = [("GET", "/api/v1/ingest/run"), ("GET", "/metrics"), ("GET", "/api/v1/runs"), ("GET", "/docs")]
    requests.append(("POST", "/api/v1/runs/run/pause"))
    expected = {"trainer": [200, 403, 403, 403, 403], "viewer": [403, 200, 200, 200, 403], "operator": [200] * 5}
    with browser(site) as client:
        for role, statuses in expected.items():
            client.headers["Authorization"] = f"Bearer {site.core.tokens.create(role, role)}"
            assert [client.request(*each).status_code for each in requests] == statuses
            site.core.tokens.revoke(role)
            assert {client.request(*each).status_code for each in requests} == {401}
    assert site.get("run", "commands")[0]["actor"] == "operator"


def test_a_link_signs_in_under_the_prefix_and_other_origins_are_refused(site):
    healthy_run(site)
    with browser(site) as client:
        assert "Sign in" in client.get("/ui/runs/run", headers={"Accept": "text/html"}).text
        answer = client.get("/ui/runs/run", params={"token": TOKEN, "tab": "audit"})
        assert answer.headers["location"] == "/steadyrun/ui/runs/run?tab=audit"
        assert "HttpOnly" in answer.headers["set-cookie"] and "Path=/steadyrun" in answer.headers["set-cookie"]
        assert {client.get(path).headers["location"] for path in ("/", "/ui")} == {"/steadyrun/ui/"}
        assert "/steadyrun/openapi.json" in client.get("/docs").text
        assert client.get("/static-offline-docs/swagger-ui.css").status_code == 200
        for origin, status in {"http://127.0.0.1:1": 403, "null": 403, site.public[:-10]: 200}.items():
            assert client.post("/api/v1/runs/run/pause", headers={"Origin": origin}).status_code == status


def test_a_trainers_large_batch_gets_through(site):
    sender = Sender(site)
    sender.client = Client(site.public, TOKEN)
    sender.send(setup_record(config={"notes": "x" * (3 << 20)}))
    assert len(site.get("run")["attempts"][0]["config"]["notes"]) == 3 << 20


def test_a_websocket_takes_a_token_and_ends_with_it(site):
    token = site.core.tokens.create("ada", "viewer")
    for refused in ({"token": None}, {"token": token, "origin": "http://127.0.0.1:1"}):
        with pytest.raises(InvalidStatus, match="403"):
            open_socket(site, **refused)
    with open_socket(site, token) as socket:
        assert socket.recv(60) == "tick"
        site.core.tokens.revoke("ada")
        with pytest.raises(ConnectionClosed, match="1008"):
            for _ in range(250):
                socket.recv(60)


@pytest.mark.parametrize("site", behind_nginx, indirect=True)
def test_the_dashboard_updates_and_steers_through_the_proxy(site):
    sender, strays = healthy_run(site, on_critical="alert"), []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.on(
            "response", lambda each: (each.status < 400 and each.url.startswith(site.public)) or strays.append(each.url)
        )
        page.goto(site.server.link(site.core.tokens.create("ada", "operator"), "/ui/runs/run"))
        page.get_by_role("button", name="Pause").click(timeout=60_000)
        assert wait_for(lambda: site.get("run", "commands"))[0]["actor"] == "ada"
        break_run(sender)
        expect(page.get_by_text(site.get("run")["headline"]).first).to_be_visible(timeout=60_000)
    assert strays == []


def test_a_token_file_is_kept_until_its_token_is_revoked(collector, tmp_path):
    file = tmp_path / "token"

    def provide():
        arguments = ("prometheus", "--role", "viewer", "--file", file, "--database-url", collector.database_url)
        assert steadyrun("token", "create", *arguments).stdout == ""
        return file.read_text()

    first = provide()
    assert provide() == first and file.stat().st_mode & 0o777 == 0o600
    collector.core.tokens.revoke("prometheus")
    assert collector.core.tokens.identify(provide()).role == "viewer"
    assert collector.core.tokens.identify(first) is None
    file.write_text("my notes")
    assert provide() == "my notes"


@pytest.mark.parametrize("url", ["train.example/steadyrun", "https://train.example/?token=s3cret", "http://a:port"])
def test_a_wrong_public_url_is_refused(collector, url):
    with pytest.raises(SteadyrunError, match="should look like"):
        Server(collector.core, public_url=url)
