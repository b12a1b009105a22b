import http.server
import json
import os
import subprocess
import sys
import threading

import pytest

COMMIT = "c" * 40
FILES = {"config.json": b"{}", "model.safetensors": b"weights", "onnx/config.json": b"[]"}
FETCH = """
import sys
from megarl.weights.files.hub import download
print(download("a/b", "not served", allow_patterns=sys.argv[1:], ignore_patterns=["*/*"]))
"""


class Mirror(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        status, body = 200, FILES.get(self.path.removeprefix(f"/a/b/resolve/{COMMIT}/"))
        if self.path in ("/api/models/a/b", "/api/models/a/b/revision/main"):
            body = json.dumps({"id": "a/b", "sha": COMMIT, "siblings": [{"rfilename": f} for f in FILES]}).encode()
        elif body is None:
            status, body = self.server.refusal, b""
        self.send_response(status)
        for name, value in {"Content-Length": len(body), "ETag": f"e{len(body)}", "X-Repo-Commit": COMMIT}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET


@pytest.fixture
def fetch(tmp_path):
    """In a new process, since the hub's client reads its settings once."""
    with http.server.HTTPServer(("127.0.0.1", 0), Mirror) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_CACHE": str(tmp_path)}

        def fetch(refusal, offline="0", pattern="*.json"):
            server.refusal, variables = refusal, os.environ | hub | {"HF_HUB_OFFLINE": offline}
            return subprocess.run([sys.executable, "-c", FETCH, pattern], env=variables, capture_output=True, text=True)

        yield fetch
        server.shutdown()


def test_a_mirror_that_lists_no_trees_serves_the_wanted_files_and_they_are_then_found_offline(fetch, tmp_path):
    folder = tmp_path / "models--a--b/snapshots" / COMMIT
    assert fetch(404).stdout == fetch(404, offline="1").stdout == f"{folder}\n"
    assert {file.name: file.read_bytes() for file in folder.iterdir()} == {"config.json": b"{}"}


def test_the_weights_follow_into_a_folder_that_holds_only_the_config(fetch, tmp_path):
    assert fetch(404).stdout == fetch(404, pattern="*.safetensors").stdout
    assert (tmp_path / "models--a--b/snapshots" / COMMIT / "model.safetensors").read_bytes() == b"weights"


def test_a_listing_that_is_forbidden_is_an_error(fetch, tmp_path):
    assert "InputError: not served: 403" in fetch(403).stderr
    assert not list(tmp_path.rglob("config.json"))
