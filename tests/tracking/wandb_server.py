"""A stand-in for W&B's API on loopback, with just enough of it to log and resume a run."""

import gzip
import json
import re
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

API_KEY = "0123456789" * 4
HISTORY = "wandb-history.jsonl"


class WandbServer(ThreadingHTTPServer):
    """Keeps what it is sent. While `is_down` is set, it answers every request with status 503."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.is_down = False
        self.has_refused = threading.Event()
        self.bodies = []
        self.runs = defaultdict(dict)  # the fields of each run, by its id
        self.history_lines = defaultdict(dict)  # the lines of each run, by their offset
        self.exit_codes = []
        self.uploads = {}

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def history(self, run_id):
        return [json.loads(line) for _, line in sorted(self.history_lines[run_id].items())]

    def graphql(self, query, variables):
        operation = re.search(r"(?:query|mutation)\s+(\w+)", query)[1]
        if operation == "UpsertBucket":
            return self._upsert_run(variables)
        if operation == "RunResumeStatus":
            return {"model": {"bucket": self._resume_status(variables["name"])}}
        if operation == "CreateRunFiles":
            files = [
                {"name": name, "uploadUrl": f"{self.url}/uploads/{name}"}
                for name in variables["files"]
            ]
            return {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": files}}
        if operation == "CreateArtifact":
            # The client takes this to mean that the content is there already.
            artifact = {"id": "1", "state": "COMMITTED", "artifactSequence": {}}
            return {"createArtifact": {"artifact": artifact}}
        if operation == "ClientIDMapping":
            return {"clientIDMapping": {"serverID": "1"}}
        viewer = {"id": "1", "entity": "team", "username": "user", "teams": {"edges": []}}
        return {"viewer": viewer, "serverInfo": {"features": []}, "project": None}

    def stream(self, run_id, content):
        if history := content.get("files", {}).get(HISTORY):
            self.history_lines[run_id] |= dict(enumerate(history["content"], history["offset"]))
        if content.get("complete"):
            self.exit_codes.append(content["exitcode"])
        return {"exitcode": None, "limits": {}}

    def _upsert_run(self, variables):
        run_id = variables.get("name") or variables["id"]
        run = self.runs[run_id]
        run |= {name: value for name, value in variables.items() if value is not None}
        project = {"id": "1", "name": run["project"], "entity": {"id": "1", "name": "team"}}
        bucket = {
            "id": run_id,
            "name": run_id,
            "displayName": run.get("displayName"),
            "project": project,
            "historyLineCount": len(self.history_lines[run_id]),
        }
        return {"upsertBucket": {"bucket": bucket, "inserted": True}}

    def _resume_status(self, run_id):
        if run_id not in self.runs:
            return None
        lines = [line for _, line in sorted(self.history_lines[run_id].items())]
        return {
            "id": run_id,
            "name": run_id,
            "config": self.runs[run_id]["config"],
            "wandbConfig": '{"t": 1}',
            "summaryMetrics": "{}",
            "historyTail": json.dumps(lines[-1:]),
            "historyLineCount": len(lines),
            "eventsTail": "[]",
            "eventsLineCount": 0,
            "logLineCount": 0,
        }


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers.get("Content-Encoding") == "gzip":
            body = gzip.decompress(body)
        self.server.bodies.append(body)
        if self.server.is_down:
            self.server.has_refused.set()
            self._answer(503, {})
        elif self.path == "/graphql":
            request = json.loads(body)
            data = self.server.graphql(request["query"], request.get("variables"))
            self._answer(200, {"data": data})
        elif self.path.endswith("/file_stream"):
            run_id = self.path.split("/")[-2]
            self._answer(200, self.server.stream(run_id, json.loads(body)))
        elif self.path.startswith("/uploads/"):
            self.server.uploads[self.path.removeprefix("/uploads/")] = body
            self._answer(200, {})
        else:
            self._answer(404, {})

    do_PUT = do_POST

    def _answer(self, status, content):
        body = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass
