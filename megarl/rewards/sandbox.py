"""Running model-written Python under bubblewrap, with no network, read-only system folders and resource limits."""

import contextlib
import functools
import math
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from megarl.config.agent import SandboxConfig
from megarl.errors import InputError

_NOBODY = 65534
_MAX_PROCESSES = 32
_MAX_FILE_BYTES = 8 << 20  # this also limits stdout and stderr, which go to files
_TMP_BYTES = 64 << 20
_SYSTEM_FOLDERS = ("/usr", "/bin", "/lib", "/lib64", "/etc/alternatives", "/etc/ld.so.cache")
_PATH = "/usr/local/bin:/usr/bin:/bin"
_ENVIRONMENT = {"PATH": _PATH, "HOME": "/tmp", "LANG": "C.UTF-8", "OMP_NUM_THREADS": "1"}
_TRIAL_TIMEOUT_S = 60


class ProgramResult(NamedTuple):
    """The output and the exit status of one sandboxed program."""

    stdout: str
    stderr: str
    status: int | None  # None: it ran out of time


def run_python(code: str, config: SandboxConfig, stdin: str = "") -> ProgramResult:
    """Run a Python program in the sandbox, and return its output and exit status.

    Raises InputError if there is no working sandbox and `config` does not allow running without one.
    """
    return _run(code, stdin, config, isolated=why_no_sandbox(config) is None)


@functools.cache
def why_no_sandbox(config: SandboxConfig) -> str | None:
    """Try the sandbox, and return None if it works, or else the reason why code will run unsandboxed.

    Raises InputError if `config` does not allow that, or if Python cannot run at all.
    """
    trial = config.model_copy(update={"timeout_s": _TRIAL_TIMEOUT_S})

    def failure(isolated: bool) -> str | None:
        try:
            run = _run("print(6 * 7)", "", trial, isolated)
        except OSError as error:
            return str(error)
        return None if run.stdout == "42\n" else run.stderr.strip()[-300:] or f"exit status {run.status}"

    problem = failure(isolated=True) if shutil.which("bwrap") else "bwrap is not installed"
    if problem and not config.allow_unsandboxed:
        raise InputError(
            f"the model's code needs a sandbox, and that does not work here: {problem}. Install bubblewrap and allow "
            "user namespaces, or set sandbox.allow_unsandboxed=true to run the code with this user's rights"
        )
    if problem and (broken := failure(isolated=False)):
        raise InputError(f"sandbox.python={_python(config)} does not run: {broken}")
    return problem


def _run(code: str, stdin: str, config: SandboxConfig, isolated: bool) -> ProgramResult:
    with contextlib.ExitStack() as stack:
        source, given, out, err = (stack.enter_context(_file(text)) for text in (code, stdin, "", ""))
        limits = f"--as={config.memory_mib << 20} --cpu={math.ceil(config.timeout_s) + 1} --fsize={_MAX_FILE_BYTES}"
        # --nproc only in the sandbox, since outside it would count all of the user's processes.
        limits += f" --core=0 --nproc={_MAX_PROCESSES}" if isolated else " --core=0"
        command = ["prlimit", *limits.split(), _python(config), "-I", "-X", "utf8", "main.py"]
        options: dict[str, Any] = {"stdin": given, "stdout": out, "stderr": err, "env": _ENVIRONMENT}
        if isolated:
            command = [*_bubblewrap(config, source.fileno()), *command]
            options |= {"pass_fds": [source.fileno()], "cwd": "/"}
            if os.geteuid() == 0:  # the limit on processes does not bind root
                options |= {"user": _NOBODY, "group": _NOBODY, "extra_groups": []}
        else:
            options["cwd"] = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
            Path(options["cwd"], "main.py").write_bytes(source.read())
        process, status = subprocess.Popen(command, start_new_session=True, **options), None
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                status = process.wait(config.timeout_s)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        return ProgramResult(_text(out), _text(err), status)


def _bubblewrap(config: SandboxConfig, source: int) -> list[str]:
    """Return the `bwrap` command line, up to the program to run. `source` is the file descriptor of the code."""
    python = Path(_python(config))
    prefixes = (str(path.parents[1]) for path in (python, python.resolve()) if len(path.parents) > 2)
    visible = [*_SYSTEM_FOLDERS, *(prefix for prefix in prefixes if not Path(prefix).is_relative_to("/usr"))]
    return [
        str(shutil.which("bwrap")),
        *f"--unshare-all --unshare-user --disable-userns --cap-drop ALL --uid {_NOBODY} --gid {_NOBODY}".split(),
        *f"--die-with-parent --new-session --proc /proc --dev /dev --size {_TMP_BYTES} --tmpfs /tmp".split(),
        *(part for path in dict.fromkeys(visible) for part in ("--ro-bind-try", path, path)),
        *f"--size {_TMP_BYTES} --tmpfs /dev/shm --remount-ro /dev".split(),
        *f"--file {source} /tmp/main.py --remount-ro / --chdir /tmp".split(),
    ]


def _python(config: SandboxConfig) -> str:
    if config.python is not None:
        return shutil.which(config.python) or config.python
    return shutil.which("python3", path=_PATH) or os.path.realpath(sys.executable)


@contextlib.contextmanager
def _file(text: str) -> Iterator[IO[bytes]]:
    with tempfile.TemporaryFile(buffering=0) as file:
        file.write(text.encode(errors="replace"))
        file.seek(0)
        yield file


def _text(file: IO[bytes]) -> str:
    file.seek(0)
    return file.read().decode(errors="replace")
