import os
import secrets
import subprocess
import sys
import tempfile
from pathlib import Path

from megarl.cluster.temporary import TemporaryFolder

OWNER = """
import sys
from pathlib import Path
from megarl.cluster.temporary import TemporaryFolder

folder = TemporaryFolder("megarl-")
folder.adopt_shared_memory([Path(sys.argv[1])])
print(folder.path, flush=True)
input()
"""


def test_a_folder_and_its_shared_memory_go_at_the_first_start_after_their_owners_death(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (shared := Path(f"/dev/shm/test-{secrets.token_hex(8)}")).touch()
    others = [tmp_path / "megarl-of-the-user", tmp_path / "megarl-of-another-machine"]
    for other in others:
        other.mkdir()
    (others[1] / ".megarl-owner-1234").touch()
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": os.environ | {"TMPDIR": str(tmp_path)}}
    with subprocess.Popen([sys.executable, "-c", OWNER, shared], text=True, **options) as owner:
        folder = Path(owner.stdout.readline().strip())
        TemporaryFolder("megarl-").close()
        assert folder.parent == tmp_path and folder.exists() and shared.exists()
        owner.kill()
    TemporaryFolder("megarl-").close()
    assert not shared.exists() and sorted(tmp_path.iterdir()) == sorted(others)
