"""A server on loopback that stands in for a reward server or a judge."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def honest(body):
    """Answer in OpenRLHF's protocol: a quarter for each time that a response says its label."""
    rewards = []
    for query, prompt, label in zip(body["query"], body["prompts"], body["labels"], strict=True):
        rewards.append(query.removeprefix(prompt).split().count(label) / 4)
    return 200, json.dumps({"rewards": rewards})


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        self.server.requests.append((self.path, self.headers.get("Authorization"), body))
        self.server.connections.add(self.client_address)
        status, text, *headers = self.server.answer(body)
        self.send_response(status)
        for header in [*headers, ("Content-Length", str(len(text.encode())))]:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(text.encode())

    do_HEAD = do_POST

    def log_message(self, *_):
        pass


@contextmanager
def serving():
    """Its `answer` is a function from a request's body to a status, a text and any headers."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
    server.requests = []
    server.connections = set()
    server.answer = honest
    server.handle_error = lambda *_: None
    server.url = f"http://127.0.0.1:{server.server_port}/v1"
    server.option = f"reward.url={server.url}"
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()
