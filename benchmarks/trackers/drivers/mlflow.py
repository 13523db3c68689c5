from collections.abc import Iterator
from functools import partial
from pathlib import Path

import mlflow


class Driver:
    """Asynchronous logging, straight to its default store of SQLite."""

    def __init__(self, folder: Path) -> None:
        mlflow.set_tracking_uri(f"sqlite:///{folder}/mlflow.db")
        self._id = mlflow.start_run().info.run_id
        self.log = partial(mlflow.log_metrics, synchronous=False)

    def finish(self) -> None:
        mlflow.flush_async_logging()
        mlflow.end_run()

    def read(self) -> Iterator[tuple[str, int, float]]:
        client = mlflow.MlflowClient()
        for name in client.get_run(self._id).data.metrics:
            yield from ((name, point.step, point.value) for point in client.get_metric_history(self._id, name))
