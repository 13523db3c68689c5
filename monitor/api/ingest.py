"""The routes that agents use."""

import msgpack
from fastapi import APIRouter, Request, Response
from pydantic import ValidationError
from starlette.concurrency import run_in_threadpool

from monitor.api.common import RunId, TheCollector, describe_errors, respond
from monitor.collector import Collector
from monitor.errors import Invalid
from trainer_agent.protocol import INGEST_PATH, MAX_RECORD_VALUES, Batch, Record, Reply, StepRecord, TableRecord

router = APIRouter(prefix=INGEST_PATH, tags=["agents"])

# A larger batch would hold up the event loop while it is decoded, and the others in its group after that.
SMALL_BODY_BYTES = 64 << 10
# Pydantic reports every bad entry of a map, and millions of reports would fill the memory.
MAX_KEYS = 100_000
# Each takes queries of its own, while other runs wait. An agent halves a batch that is refused.
MAX_OTHER_RECORDS = 1000
_BODY = {"required": True, "content": {"application/msgpack": {"schema": {"type": "string", "format": "binary"}}}}


@router.post("", response_model=Reply, openapi_extra={"requestBody": _BODY})
async def ingest(request: Request, collector: TheCollector) -> Response:
    """Store a `trainer_agent.protocol.Batch`. Sending it again changes nothing."""
    body = await request.body()
    if len(body) > SMALL_BODY_BYTES:
        return respond(await run_in_threadpool(_ingest, collector, body))
    return respond(await collector.grouping.ingest(decode(body)))


@router.get("/{run_id}")
def verdicts(run_id: RunId, collector: TheCollector) -> Reply:
    """The health of a run's checkpoints, for a trainer that is starting again."""
    return Reply(verdicts=collector.intake.verdicts(run_id))


def decode(body: bytes) -> Batch:
    too_many = Invalid(f"A record may hold at most {MAX_RECORD_VALUES:,} values.")
    try:
        batch = Batch.model_validate(msgpack.unpackb(body, max_array_len=MAX_RECORD_VALUES, max_map_len=MAX_KEYS))
    except ValidationError as error:
        raise Invalid(describe_errors(error.errors())) from error
    except (ValueError, msgpack.UnpackException) as error:
        if "max_array_len" in str(error):
            raise too_many from error
        if "max_map_len" in str(error):
            raise Invalid(f"A map in a batch may have at most {MAX_KEYS:,} keys.") from error
        raise Invalid(f"The body is not MessagePack ({error}).") from error
    if len(body) > MAX_RECORD_VALUES and max(map(_count_values, batch.records), default=0) > MAX_RECORD_VALUES:
        raise too_many
    if sum(type(each) not in (StepRecord, TableRecord) for each in batch.records) > MAX_OTHER_RECORDS:
        raise Invalid(f"A batch may hold at most {MAX_OTHER_RECORDS:,} records that are not steps.")
    return batch


def _count_values(record: Record) -> int:
    if isinstance(record, TableRecord):
        return len(record.steps) * len(record.names)
    return sum(map(len, record.values.values())) if isinstance(record, StepRecord) else 0


def _ingest(collector: Collector, body: bytes) -> Reply:
    return collector.intake.ingest(decode(body))
