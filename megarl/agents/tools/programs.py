"""Running a user's own agent program as an episode."""

import asyncio
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from megarl.cluster.process_tree import die_with_parent, kill_tree

_TAIL_BYTES = 2000
_POLL_S = 0.02


def path_with_own_python() -> str:
    """So that `python` in a command is megarl's, whether or not its environment was activated."""
    return os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])


async def run_program(command: Sequence[str], question: str, variables: Mapping[str, str]) -> str | None:
    """The question is its standard input, and replaces an argument `{prompt}`. Returns why it failed, if it did."""
    arguments = [question if argument == "{prompt}" else argument for argument in command]
    no_proxy = ",".join(filter(None, [os.environ.get("no_proxy", os.environ.get("NO_PROXY")), "127.0.0.1"]))
    environment = os.environ | {"PATH": path_with_own_python(), "no_proxy": no_proxy, "NO_PROXY": no_proxy, **variables}
    with tempfile.TemporaryFile() as stdin, tempfile.TemporaryFile() as output:
        stdin.write(question.encode())
        stdin.seek(0)
        process = subprocess.Popen(
            arguments,
            stdin=stdin,
            stdout=output,
            stderr=output,
            env=environment,
            start_new_session=True,
            preexec_fn=die_with_parent,
        )
        try:
            while not os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):  # it keeps its pid
                await asyncio.sleep(_POLL_S)
        finally:
            kill_tree(process.pid)
            process.wait()
        output.seek(max(output.seek(0, os.SEEK_END) - _TAIL_BYTES, 0))
        tail = output.read().decode(errors="replace").strip()
        return f"agent.command ended with status {process.returncode}:\n{tail}" if process.returncode else None
