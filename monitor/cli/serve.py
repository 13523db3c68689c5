"""`steadyrun serve`."""

import gc
import os
import signal
import socket
import sys
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from trainer_agent.errors import SteadyrunError
from trainer_agent.protocol import DEFAULT_PORT

DatabaseUrl = Annotated[
    str | None,
    typer.Option(
        envvar="STEADYRUN_DATABASE_URL", help="sqlite:///FILE or postgresql://... Default: in the data folder."
    ),
]
Notify = Annotated[
    list[str] | None,
    typer.Option(envvar="STEADYRUN_NOTIFY", help="An Apprise URL; repeatable. The variable keeps it out of `ps`."),
]

# Also the wait before the first sweep, in which trainers that outlived the collector are heard from again.
EXPIRY_SECONDS = 600


def serve(
    host: Annotated[str, typer.Option(help="0.0.0.0 lets other machines in.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535)] = DEFAULT_PORT,
    database_url: DatabaseUrl = None,
    rules: Annotated[Path | None, typer.Option(help="A TOML file of your own rules, reloaded when it changes.")] = None,
    public_url: Annotated[
        str | None, typer.Option(envvar="STEADYRUN_PUBLIC_URL", help="How browsers reach it through a proxy.")
    ] = None,
    notify: Notify = None,
    keep_days: Annotated[
        int | None,
        typer.Option(envvar="STEADYRUN_KEEP_DAYS", min=1, max=36500, help="Delete runs that are silent this long."),
    ] = None,
) -> None:
    """Run the collector, the dashboard and /metrics on one port."""
    from monitor.api.server import Server
    from monitor.collector import Collector
    from monitor.rules import RulesError
    from monitor.store.removal import expire_runs
    from trainer_agent.delivery.client import Client
    from trainer_agent.delivery.upload import upload_left_behind
    from trainer_agent.home import ensure_token

    targets = []
    if notify:
        from monitor.alerts.notifier import Notifier
        from monitor.alerts.targets import parse_targets

        targets = parse_targets(notify)
    token = ensure_token()
    try:
        collector = Collector(token, database_url, rules)
    except RulesError as error:
        raise SteadyrunError(str(error)) from error
    server = Server(collector, host, port, public_url)
    if targets:
        Notifier(collector.database, targets, server.public_url).start(collector.every)
    if keep_days:
        collector.every(EXPIRY_SECONDS, partial(expire_runs, collector.database, keep_days))
    # A trainer on this account that ended while the collector was away has left its data on disk.
    for url in {server.url, server.url.replace("127.0.0.1", "localhost")}:
        collector.every(2, partial(upload_left_behind, Client(url, token)))
    # A token that was handed in is often a deployment's secret, and must stay out of its logs.
    given = os.environ.get("STEADYRUN_TOKEN") and not os.isatty(1)
    print(
        f"Dashboard: {server.public_url}/ui/ (sign in with STEADYRUN_TOKEN)"
        if given
        else f"Dashboard: {server.link(token)}"
    )
    reachable = f"http://{socket.gethostname()}:{server.port}" if host in ("0.0.0.0", "::") else server.url
    print(f"Trainers:  STEADYRUN_URL={server.public_url if public_url else reachable}")
    if targets:
        print(f"Notifying: {', '.join(target.name for target in targets)}")
    print(f"Data:      {collector.database.place}", flush=True)
    _tune_process()
    server.run()


def _tune_process() -> None:
    # A batch is tens of thousands of small lists, and by default half of ingest goes on collecting garbage.
    gc.freeze()
    gc.set_threshold(50_000, 20, 20)
    # A transaction lets go of the GIL for every row, and by default waits 5 ms for it while a page is being built.
    sys.setswitchinterval(0.0005)
    # Uvicorn passes the signal on when it has stopped. By default that would cut off a notification being sent.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
