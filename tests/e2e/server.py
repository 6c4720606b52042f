"""Runs `sinter serve` on a free loopback port."""

import http.client
import json
import os
import re
import subprocess
import sys
import threading
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from queue import Queue
from typing import IO, Any

Json = dict[str, Any]

PATIENCE_SECONDS = 900
READY = re.compile(r"API server is ready at (http://127\.0\.0\.1:\d+)")
REQUEST = re.compile(r"request (api=|refused)")


@dataclass(frozen=True)
class Server:
    url: str
    pid: int

    def connect(self) -> http.client.HTTPConnection:
        return http.client.HTTPConnection(self.url.removeprefix("http://"), timeout=PATIENCE_SECONDS)

    def metrics(self) -> dict[str, float]:
        """By name. Of those that differ only in their labels, the last."""
        connection = self.connect()
        connection.request("GET", "/metrics")
        samples = re.findall(r"^([\w:]+)\{.*\} (\S+)$", connection.getresponse().read().decode(), re.MULTILINE)
        return {name: float(value) for name, value in samples}

    def post(self, path: str, body: Json) -> Json:
        request = urllib.request.Request(
            self.url + path,
            json.dumps(body).encode(),
            {"Content-Type": "application/json"},
        )
        without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with without_proxy.open(request, timeout=PATIENCE_SECONDS) as response:
            reply: Json = json.load(response)
        return reply


def relay_log(log: IO[str], urls: Queue[str | None], quiet: bool) -> None:
    for line in log:
        if not (quiet and REQUEST.search(line)):
            sys.stderr.write(line)
        if ready := READY.search(line):
            urls.put(ready[1])
    urls.put(None)


@contextmanager
def serve(binary: Path, model: str, flags: Sequence[str], quiet: bool = False, status: int = 0) -> Iterator[Server]:
    """On leaving, the server is asked to stop, and must end with `status`. `quiet` leaves requests out of the log."""
    command = [str(binary.resolve()), "serve", "--model", model, "--port", "0", *flags]
    environment = {k: v for k, v in os.environ.items() if k != "SINTER_API_KEY"}
    process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment)
    try:
        urls: Queue[str | None] = Queue()
        threading.Thread(target=relay_log, args=(process.stderr, urls, quiet), daemon=True).start()
        url = urls.get(timeout=PATIENCE_SECONDS)
        assert url, f"the server exited with {process.wait()} before it was ready"
        yield Server(url, process.pid)
        process.terminate()
        assert process.wait(PATIENCE_SECONDS) == status, "the server did not stop cleanly"
    finally:
        process.kill()
        process.wait()
