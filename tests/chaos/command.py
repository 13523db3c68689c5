"""The `steadyrun` command, which can be given a wrong clock or be killed inside a migration."""

import os
import signal
import sys

from sqlalchemy import Engine, event

from monitor import cli
from tests.chaos import clock
from tests.chaos.forks import note


def main(words, skew=0, die_at_statement=None):
    if skew:
        clock.skew(skew)
    # The first transaction is the migration's.
    changes, commits = [], []
    event.listen(Engine, "commit", lambda _: commits or commits.append(True))

    @event.listens_for(Engine, "after_cursor_execute")
    def migrating(connection, cursor, statement, *_):
        if statement.lstrip().startswith(("CREATE", "ALTER", "DROP", "INSERT", "UPDATE", "DELETE")) and not commits:
            changes.append(statement)
            note("migrating")
            if len(changes) == die_at_statement:
                os.kill(os.getpid(), signal.SIGKILL)

    sys.argv = ["steadyrun", *words]
    cli.main()
