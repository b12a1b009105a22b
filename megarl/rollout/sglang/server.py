"""The life of one replica's SGLang processes."""

import asyncio
import ctypes
import functools
import logging
import signal
import threading
from pathlib import Path
from typing import Any

import psutil

from megarl.rollout.processes import EngineProcesses
from megarl.rollout.sglang.images import manager_without_processor


class SGLangServer:
    """Starts and ends one replica's SGLang processes.

    On a crash or a shutdown, SGLang itself would kill this process's whole tree, which may be the driver's.
    """

    def __init__(self, arguments: dict[str, Any]) -> None:
        # With data-parallel attention, the schedulers are the children of a controller.
        self.processes = EngineProcesses("SGLang", lambda process: "controller" in " ".join(process.cmdline()))
        with self.processes.starting():
            self.engine = _launch(arguments)
        self.guard = self.processes.guard
        self.manager = self.engine.tokenizer_manager  # Engine's own methods refuse to run inside an event loop
        self.processes.folder.adopt_shared_memory(
            file for process in self.processes.all for file in _shared_files(process.pid)
        )
        if self.manager is not None:  # a replica has one, on its first node
            self.manager._subprocess_watchdog.stop()
            _start_reply_loop(self.manager, asyncio.get_running_loop())

    def close(self) -> None:
        for task in self.manager.asyncio_tasks if self.manager else ():
            task.cancel()
        self.processes.close()


def _launch(arguments: dict[str, Any]) -> Any:
    from sglang.srt.entrypoints.engine import Engine, init_tokenizer_manager

    from megarl.rollout.sglang.scheduler import run_scheduler

    class OwnedEngine(Engine):  # type: ignore[misc]
        run_scheduler_process_func = staticmethod(run_scheduler)
        if arguments.get("enable_multimodal"):
            init_tokenizer_manager_func = staticmethod(
                functools.partial(init_tokenizer_manager, TokenizerManagerClass=manager_without_processor())
            )

        @classmethod
        def _launch_detokenizer_subprocesses(cls, **_: Any) -> tuple[list[Any], list[str]]:
            """Start none. With no tokenizer, SGLang 1.0.1 sends it nothing, and it would take a gigabyte to import."""
            return [], []

        def shutdown(self) -> None:
            """Do nothing: `SGLangServer.close` ends SGLang's processes, and no others."""

    # A crashing child sends SIGQUIT here. `signal.signal` works on the main thread only, and a Ray actor is not on it.
    ctypes.CDLL(None).signal(signal.SIGQUIT, ctypes.c_void_p(signal.SIG_IGN))
    logging.getLogger(Engine.__module__).addFilter(lambda record: "SIGQUIT handler" not in record.getMessage())
    return OwnedEngine(**arguments, custom_sigquit_handler=signal.SIG_IGN)


def _start_reply_loop(manager: Any, loop: asyncio.AbstractEventLoop) -> None:
    """Start SGLang's reply loop, and take back the two signal handlers that it replaces on the main thread."""
    handlers = {signal.SIGTERM: signal.getsignal(signal.SIGTERM), signal.SIGQUIT: signal.SIG_IGN}
    manager.auto_create_handle_loop()
    if threading.current_thread() is threading.main_thread():
        for number, handler in handlers.items():
            loop.remove_signal_handler(number)
            signal.signal(number, handler)


def _shared_files(pid: int | None) -> set[Path]:
    """The files that one of SGLang's processes has made in shared memory. It never removes them."""
    try:
        return {
            Path(region.path) for region in psutil.Process(pid).memory_maps() if region.path.startswith("/dev/shm/sgl")
        }
    except psutil.Error:
        return set()
