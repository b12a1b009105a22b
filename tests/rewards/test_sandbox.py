import json
import socket

import psutil
import pytest

from megarl.config.agent import SandboxConfig
from megarl.errors import InputError
from megarl.rewards.code import unit_tests
from megarl.rewards.sandbox import run_python, why_no_sandbox

pytestmark = pytest.mark.slow

CONFIG = SandboxConfig(timeout_s=3, memory_mib=256)
ADD = "def add(a, b):\n    return a + b\n"
STREAMS = json.dumps({"inputs": ["1 2\n", "5 5\n"], "outputs": ["3\n", "10"]})
CALLS = {"fn_name": "add", "inputs": [[1, 2], "4\n5"], "outputs": [[3], "9"]}


@pytest.fixture
def bubblewrap(program):
    program("bwrap")


def test_code_sees_no_network_file_or_secret_of_the_host(bubblewrap, tmp_path, monkeypatch):
    monkeypatch.setenv("A_SECRET", "x")
    (tmp_path / "private").write_text("x")
    with socket.create_server(("127.0.0.1", 0)) as server:
        attempts = {
            f"import socket; socket.create_connection({server.getsockname()})": "ConnectionRefusedError",
            f"open('{tmp_path}/private')": "FileNotFoundError",
            "open('/usr/new', 'w')": "Error: [Errno",
            "import os; os.environ['A_SECRET']": "KeyError",
            "bytearray(300 << 20)": "MemoryError",
            "while True: print('x' * 9999)": "File too large",
            "import subprocess; [subprocess.Popen(['sleep', '6.06']) for _ in range(99)]": "BlockingIOError",
        }
        for code, error in attempts.items():
            run = run_python(code, CONFIG)
            assert run.status and error in run.stderr, code
    assert run_python("open('kept', 'w'); print(input())", CONFIG, "é").stdout == "é\n"
    assert run_python("open('kept')", CONFIG).status == 1
    assert run_python("import time; time.sleep(600)", CONFIG).status is None
    assert not [p for p in psutil.process_iter(["cmdline"]) if p.info["cmdline"] == ["sleep", "6.06"]]


def test_with_no_sandbox_code_runs_only_if_that_is_allowed(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(InputError, match=r"bwrap is not installed.*sandbox\.allow_unsandboxed"):
        run_python("print(1)", SandboxConfig(memory_mib=999))
    allowed = SandboxConfig(allow_unsandboxed=True)
    assert run_python("print(1)", allowed).stdout == "1\n" and why_no_sandbox(allowed)


@pytest.mark.parametrize(
    ("solution", "tests", "expected"),
    [
        (
            "Try\n```python\n1 / 0\n```\nNo:\n```python\nprint(sum(map(int, input().split())))\n```\n```sh\nrun\n```",
            STREAMS,
            1,
        ),
        ("1. Run\n   ```python\n   print(sum(map(int, input().split())))\n   ```\n```\n3\n```", STREAMS, 1),
        ("42", "def test_add():\n    assert add(1, 2) == 3", 0),
        (ADD, "def check(f):\n    assert f(1, 2) == 3\ncheck(add)", 1),
        ("print(3)", STREAMS, 0),
        ("while True: pass", STREAMS, 0),
        (f"```\n{ADD}print('noise', end='')\n```", CALLS, 1),
        ("class Solution:\n    def add(self, a: List, b):\n        return a + b", CALLS, 1),
        ("def add(a, b):\n    return 3", CALLS, 0),
        (ADD, ["assert add(1, 2) == 3", "assert add(0, 0) == 0"], 1),
        (ADD, "assert add(1, 2) == 4", 0),
        ("import os\nos._exit(0)", "assert add(1, 2) == 3", 0),
    ],
)
def test_a_program_scores_only_by_passing_every_test(bubblewrap, solution, tests, expected):
    assert unit_tests(solution, tests, CONFIG)["score"] == expected
