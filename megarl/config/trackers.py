"""The recipe's sections for experiment trackers: `run.wandb`, `run.mlflow` and `run.swanlab`."""

from pydantic import Field

from megarl.config.fields import Section, Text

TRACKERS = ("wandb", "mlflow", "swanlab")  # their keys in `run`, which are also verl's names for them


class TrackerConfig(Section):
    project: Text
    name: Text | None = None


class WandbConfig(TrackerConfig):
    project: Text = Field(description="The Weights & Biases project to log to.")
    name: Text | None = Field(None, description="The run's name in Weights & Biases. null: the name of the run folder.")
    entity: Text | None = Field(None, description="The Weights & Biases team. null: the account's default.")


class MlflowConfig(TrackerConfig):
    project: Text = Field(description="The MLflow experiment to log to. It is created if it does not exist.")
    name: Text | None = Field(None, description="The run's name in MLflow. null: the name of the run folder.")
    uri: Text | None = Field(
        None,
        description="MLflow's tracking URI. null: `$MLFLOW_TRACKING_URI` or, without that, `mlflow/mlflow.db` in the "
        "run folder.",
    )


class SwanlabConfig(TrackerConfig):
    project: Text = Field(description="The SwanLab project to log to.")
    name: Text | None = Field(None, description="The run's name in SwanLab. null: the name of the run folder.")
    workspace: Text | None = Field(None, description="The SwanLab workspace. null: the account's own.")
