"""A bad network between a trainer and the test's own collector."""

import http.client
import random
import threading
import time
from collections import Counter
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

FAULTS = ("slow", "request lost", "reply lost", "reply cut", "twice", "again later", "bad gateway")


class Proxy(ThreadingHTTPServer):
    """Each request meets one of `faults`, drawn by the seed. None lets it pass, and "silence" never answers."""

    def __init__(self, collector_port, seed):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.collector_port = f"http://127.0.0.1:{self.server_port}", collector_port
        self.random, self.faults, self.dealt = random.Random(seed), [None], Counter()
        self.remembered = []
        self.spoken = threading.Event()
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def __exit__(self, *_):
        self.spoken.set()
        self.shutdown()
        self.server_close()

    def forward(self, request):
        connection = http.client.HTTPConnection("127.0.0.1", self.collector_port)
        try:
            connection.request(*request)
            response = connection.getresponse()
            return response.status, response.read()
        finally:
            connection.close()


class _Handler(BaseHTTPRequestHandler):
    def serve(self):
        proxy = self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = (self.command, self.path, body, dict(self.headers))
        fault = proxy.random.choice(proxy.faults)
        proxy.dealt[fault] += 1
        with suppress(OSError, http.client.HTTPException):
            if fault == "silence":
                proxy.spoken.wait()
            elif fault == "bad gateway":
                self.answer(502, b"<html>Bad gateway</html>")
            elif fault != "request lost":
                self.relay(request, fault)

    do_GET = do_POST = serve

    def relay(self, request, fault):
        proxy = self.server
        if fault == "slow":
            time.sleep(proxy.random.uniform(0.1, 0.5))
        elif fault == "twice":
            threading.Thread(target=proxy.forward, args=[request], daemon=True).start()
        elif fault == "again later" and proxy.remembered:
            proxy.forward(proxy.random.choice(proxy.remembered))
        proxy.remembered.append(request)
        status, body = proxy.forward(request)
        if fault != "reply lost":
            self.answer(status, body, cut=fault == "reply cut")

    def answer(self, status, body, cut=False):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(body[: len(body) // 2] if cut else body)

    def log_message(self, *_):
        pass
