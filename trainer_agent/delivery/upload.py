"""Moving a spool's batches to the collector."""

from collections.abc import Callable

from trainer_agent.delivery.batches import PackedBatch
from trainer_agent.delivery.client import Client
from trainer_agent.delivery.spool import Spool
from trainer_agent.errors import CollectorError, warn

# The batch itself is at fault, so sending it again cannot help.
REFUSED = (413, 422)


def send_oldest(spool: Spool, send: Callable[[PackedBatch, bool], object]) -> None:
    """Send the head of the spool and remove it. `send` is also told whether that is all there is.

    A refused batch is halved until the record at fault is found, and that is dropped so that it blocks no other. The
    collector sees its number missing and records the gap.
    """
    if not (oldest := spool.peek()):
        return
    batch, caught_up = oldest
    try:
        send(batch, caught_up)
    except CollectorError as error:
        if error.status not in REFUSED:
            raise
        if len(batch.records) > 1:
            spool.replace(*batch.halves())
            return
        if spool.refusal != (reason := str(error)):
            warn(f"the collector refused a record, which is dropped: {reason}")
            spool.refusal = reason
    spool.replace()


def upload_left_behind(
    client: Client, run_id: str = "*", *, any_url: bool = False, progress: Callable[[], None] = lambda: None
) -> list[str]:
    """Deliver the spools of trainers that are gone, and return their runs' ids.

    Without `any_url`, data that was meant for another collector stays where it is.
    """
    runs = []
    for spool in Spool.left_behind(client.home, run_id):
        if spool and (any_url or spool.url == client.url):
            while spool:
                send_oldest(spool, lambda batch, last: client.send(batch.body(live=False, caught_up=last)))
                progress()
            runs.append(spool.folder.parent.name)
    return list(dict.fromkeys(runs))
