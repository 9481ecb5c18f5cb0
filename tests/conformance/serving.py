"""Starts the server on a free port of the loopback address."""

import contextlib
import http.client
import json
import socket
import subprocess
from urllib.parse import urlsplit

import openai

from command import BINARY


class Server:
    def __init__(self, process):
        self.process = process
        self.url = json.loads(process.stdout.readline())["url"]

    def connect(self):
        return http.client.HTTPConnection(urlsplit(self.url).netloc, timeout=120)

    def socket(self):
        return socket.create_connection((urlsplit(self.url).hostname, urlsplit(self.url).port))

    def start(self, path, body=None, headers=None):
        """Sends a request, and gives its connection."""
        connection = self.connect()
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        connection.request("GET" if body is None else "POST", path, data, headers or {})
        return connection

    def ask(self, path, body=None, headers=None):
        with contextlib.closing(self.start(path, body, headers)) as connection:
            response = connection.getresponse()
            return response.status, json.loads(response.read())

    def unfinished(self):
        return self.ask("/health")[1]["requests"]

    def resident_kb(self):
        return int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(self.process.pid)]))


@contextlib.contextmanager
def serve(*flags, descriptors=None, stderr=None):
    device = [] if "--device" in flags else ["--device", "cpu"]
    command = [BINARY, "serve", "--port", "0", *device, "--json", *map(str, flags)]
    if descriptors:
        command = ["sh", "-c", f'ulimit -n {descriptors} && exec "$0" "$@"', *command]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=stderr, text=True) as process:
        try:
            yield Server(process)
        finally:
            process.kill()


def client(server, key="unused"):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, max_retries=0)


def events(response):
    """The objects of a stream, which must end properly."""
    *lines, last = response.read().decode().removesuffix("\n\n").split("\n\n")
    assert last == "data: [DONE]"
    return [json.loads(line.removeprefix("data: ")) for line in lines]
