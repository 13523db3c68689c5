"""A run that breaks, a reader of /metrics, and somewhere for notifications to arrive."""

import json
import math
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from prometheus_client.parser import text_string_to_metric_families

from tests.support import Sender, setup_record, step_record


def steps(first, last, **values):
    return [step_record(step, {"grad_norm": 0.2 + step % 5 / 100} | values) for step in range(first, last + 1)]


def healthy_run(live, run_id="run", name=None, **setup):
    """At step 60, with a healthy checkpoint of step 20."""
    sender = Sender(live, run_id, run_name=name or run_id)
    sender.send(setup_record(**setup), *steps(1, 20), sender.checkpoint(20), *steps(21, 60))
    return sender


def break_run(sender, first=61, **fields):
    """Opens a critical incident."""
    return sender.send(*steps(first, first + 9, grad_norm=math.nan), **fields)


def scrape(live):
    """A function from a name and some labels to the matching values."""
    text = live.http.get("/metrics").raise_for_status().text
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    return lambda name, **labels: [
        sample.value for sample in samples if sample.name == name and labels.items() <= sample.labels.items()
    ]


class Inbox:
    """Takes JSON by POST. It answers with `status`, and only while `open` is set."""

    def __init__(self):
        self.received, self.requests, self.status, self.open = [], 0, 200, threading.Event()
        self.open.set()
        inbox = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body, status = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), inbox.status
                inbox.requests += 1
                inbox.open.wait(30)
                if status == 200:
                    inbox.received.append(body)
                self.send_response(status)
                self.send_header("Content-Length", "2")
                self.end_headers()
                self.wfile.write(b"ok")

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.address = f"127.0.0.1:{self._server.server_port}"
        self.target = f"json://{self.address}/s3cret-path"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.open.set()
        self._server.shutdown()
        self._server.server_close()
