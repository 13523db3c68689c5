"""What /metrics says: the collector's own health, and the runs."""

import logging
import time
from collections.abc import Iterator
from importlib.metadata import version

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from sqlalchemy import func, select
from sqlalchemy.exc import SQLAlchemyError
from sqlalchemy.orm import Session

from monitor.alerts.run_metrics import run_metrics
from monitor.collector import Collector
from monitor.store.tables import Event, Notification

logger = logging.getLogger("steadyrun")

_VERSION = version("steadyrun")


class Metrics:
    """Has a registry of its own, since one process may hold several collectors."""

    def __init__(self, collector: Collector, public_url: str | None) -> None:
        self._collector, self._public_url = collector, public_url or ""
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter(
            "steadyrun_http_requests", "Requests answered.", ["handler", "status"], registry=registry
        )
        self.durations = Histogram(
            "steadyrun_http_request_duration_seconds", "Time taken to answer.", ["handler"], registry=registry
        )
        registry.register(self)

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        build = GaugeMetricFamily("steadyrun_build_info", "The collector.", labels=["version", "public_url"])
        build.add_metric([_VERSION, self._public_url], 1)
        yield build
        valid = self._collector.rules.problem is None
        yield GaugeMetricFamily("steadyrun_rules_file_valid", "0 while a changed rules file is refused.", int(valid))
        try:
            with self._collector.database.read() as db:
                stored = [*run_metrics(db), *_notification_metrics(db)]
        except SQLAlchemyError as error:
            logger.error("The metrics cannot be read from the database (%s)", type(error).__name__)
            stored = []
        yield GaugeMetricFamily("steadyrun_database_up", "Whether the database answered.", int(bool(stored)))
        yield from stored


def _notification_metrics(db: Session) -> Iterator[Metric]:
    retried = (Notification.state.in_(("waiting", "sending")), Notification.tries > 0)
    count, oldest = db.execute(
        select(func.count(), func.min(Event.time)).select_from(Notification).join(Event).where(*retried)
    ).one()
    yield GaugeMetricFamily("steadyrun_notifications_retrying", "Notifications that a target has not taken.", count)
    age = 0 if oldest is None else max(0, round(time.time() - oldest, 3))
    yield GaugeMetricFamily("steadyrun_notifications_retrying_age_seconds", "Age of the oldest of those.", age)
