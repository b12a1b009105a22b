"""Logging to SwanLab."""

import secrets
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

from megarl.config.trackers import SwanlabConfig
from megarl.trainer.logs.tracker import Tracker

# They would send the command line, git's remote address, and lists of the machine's hardware and packages.
_PROBES = ("hardware", "runtime", "requirements", "conda", "git", "monitor", "swanlab")


class SwanlabLog(Tracker[SwanlabConfig]):
    NAME, TITLE, PACKAGES = "swanlab", "SwanLab", "swanlab"

    def _start(self, run_id: str | None) -> tuple[str, str]:
        import swanlab

        settings = {"interactive": False, "probe": dict.fromkeys(_PROBES, False), "terminal": {"proxy_type": "none"}}
        # On the main thread, SwanLab would take over Ctrl-C, on which a run must save a checkpoint.
        with ThreadPoolExecutor(1) as thread:
            self._run = thread.submit(
                swanlab.init,
                project=self._config.project,
                workspace=self._config.workspace,
                name=self._run_name,
                id=run_id or secrets.token_hex(8),
                resume="allow",
                log_dir=str(self._folder),
                config=self._recipe,
                settings=swanlab.Settings(**settings),
            ).result()
        return self._run.id, self._run.url if self._run.mode == "online" else f"{self._run.mode}, in {self._folder}"

    def _send(self, step: int, metrics: Mapping[str, float]) -> None:
        self._run.log({name: float(value) for name, value in metrics.items()}, step=step)

    def _finish(self, failed: bool) -> None:
        self._run.finish(*(("crashed", "see the run's own log") if failed else ("success",)))
