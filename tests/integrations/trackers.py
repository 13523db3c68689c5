"""Keeping the trackers on this machine, and reading back what they stored."""

import json
from pathlib import Path

OFFLINE = {
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_SILENT": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
}


def keep_local(monkeypatch, folder):
    for name, value in OFFLINE.items():
        monkeypatch.setenv(name, value)
    for name in ("WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(folder))
    # No system monitor, so nothing asks around what machine this is.
    monkeypatch.setenv("WANDB_X_DISABLE_STATS", "true")
    monkeypatch.setenv("WANDB_X_DISABLE_META", "true")
    monkeypatch.setenv("WANDB_X_DISABLE_MACHINE_INFO", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (folder / "mlruns").as_uri())
    monkeypatch.setenv("TENSORBOARD_LOGGING_DIR", str(folder / "events"))


def wandb_rows(folder):
    """The history in an offline run's file: 32 KiB blocks of framed pieces, which join into protobuf records."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, pieces, rows = next(Path(folder).rglob("*.wandb")).read_bytes(), 7, b"", []
    while at + 7 <= len(data):
        if (left := -at % 32768) and left < 7:
            at += left
            continue
        size, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        pieces, at = pieces + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):
            items, pieces = Record.FromString(pieces).history.item, b""
            if items:
                rows.append({item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items})
    return rows


def tensorboard_series(folder, name):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(folder), purge_orphaned_data=False).Reload()
    return [(event.step, event.value) for event in events.Scalars(name)]


def mlflow_series(run_id, name):
    import mlflow

    mlflow.flush_async_logging()
    return sorted((each.step, each.value) for each in mlflow.MlflowClient().get_metric_history(run_id, name))
