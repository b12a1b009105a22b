"""Logging to MLflow."""

import os
import re
import time
from collections.abc import Mapping

from megarl.config.references import leaves
from megarl.config.secrets import remember_text
from megarl.config.trackers import MlflowConfig
from megarl.errors import shortened
from megarl.trainer.logs.tracker import Tracker

_DEFAULTS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_LOGGING_LEVEL": "WARNING",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    # With MLflow's own limits, a server that is down would hold up a step for many minutes.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "3",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "15",
}
_LONGEST_NAME, _LONGEST_VALUE = 200, 5000


class MlflowLog(Tracker[MlflowConfig]):
    """Uses MLflow's client. Its `start_run` would also send the script's path, the user's name and git's state."""

    NAME, TITLE, PACKAGES = "mlflow", "MLflow", "mlflow-skinny sqlalchemy alembic"

    def _start(self, run_id: str | None) -> tuple[str, str]:
        for name, value in _DEFAULTS.items():
            os.environ.setdefault(name, value)
        from mlflow import MlflowClient

        uri = self._config.uri or os.environ.get("MLFLOW_TRACKING_URI") or self._local_uri()
        remember_text(uri)  # it may have a password
        self._client = client = MlflowClient(uri)
        found = client.get_experiment_by_name(self._config.project)
        experiment = found.experiment_id if found else client.create_experiment(self._config.project)
        # A resume may name another server or project, which does not have the run.
        if not (run_id and client.search_runs([experiment], f"attributes.run_id = '{run_id}'")):
            run_id = client.create_run(experiment).info.run_id
        self._run_id = str(run_id)
        client.update_run(run_id, status="RUNNING", name=self._run_name)
        self._send_recipe()
        return self._run_id, f"run {run_id} in {uri}"

    def _local_uri(self) -> str:
        from sqlalchemy import URL

        return URL.create("sqlite", database=str(self._folder.absolute() / "mlflow.db")).render_as_string()

    def _send_recipe(self) -> None:
        """Log each key as a parameter. Those cannot change, so a key that a resume changes becomes a tag."""
        from mlflow.entities import Param, RunTag

        keys = {
            _accepted(".".join(map(str, place))): shortened(str(value), _LONGEST_VALUE)
            for place, value in leaves(self._recipe)
        }
        logged = self._client.get_run(self._run_id).data.params
        new = [Param(key, value) for key, value in keys.items() if key not in logged]
        changed = [RunTag(key, value) for key, value in keys.items() if logged.get(key, value) != value]
        self._client.log_batch(self._run_id, params=new, tags=changed)

    def _send(self, step: int, metrics: Mapping[str, float]) -> None:
        from mlflow.entities import Metric

        now = int(time.time() * 1000)
        batch = [Metric(_accepted(name), float(value), now, step) for name, value in metrics.items()]
        self._client.log_batch(self._run_id, metrics=batch)

    def _finish(self, failed: bool) -> None:
        self._client.set_terminated(self._run_id, "FAILED" if failed else "FINISHED")


def _accepted(name: str) -> str:
    """Return a name that MLflow accepts: a relative path of letters, digits and a few signs. As in verl, @ is _at_."""
    parts = (re.sub(r"[^\w.\- ]", "_", part) for part in shortened(name.replace("@", "_at_"), _LONGEST_NAME).split("/"))
    return "/".join(part if part.strip(".") else "_" for part in parts)
