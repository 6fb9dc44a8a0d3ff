"""Each tracker's own client, behind one interface. These run in a process of their own: see `relay`."""

import logging
import os
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import ClassVar, Literal

from bertsmith.choices import Tracker

Point = tuple[str, float, int]  # a name, its value, and the step
Status = Literal["finished", "failed", "killed"]

EVENTS_FOLDER, EVENTS_SUFFIX = "tensorboard", ".bertsmith"


class Client(ABC):
    """The interface to a tracker. Any exception ends the tracking, and its text becomes the warning."""

    module: ClassVar[str]
    package: ClassVar[str]  # its name for pip
    # Set before the client is imported, which is when it would start to report on its user.
    environment: ClassVar[Mapping[str, str]] = {}

    @abstractmethod
    def __init__(self, out: Path, options: Mapping[str, str]) -> None: ...

    @abstractmethod
    def log(self, points: Sequence[Point]) -> None: ...

    @abstractmethod
    def close(self, status: Status) -> None: ...


class TensorBoard(Client):
    """Writes event files as torch's SummaryWriter does, without the seconds that importing torch takes."""

    module = package = "tensorboard"

    def __init__(self, out: Path, options: Mapping[str, str]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        self._event, self._file = Event, EventFileWriter(str(out / EVENTS_FOLDER), filename_suffix=EVENTS_SUFFIX)

    def log(self, points: Sequence[Point]) -> None:
        for name, value, step in points:
            summary = {"value": [{"tag": name, "simple_value": value}]}
            self._file.add_event(self._event(wall_time=time.time(), step=step, summary=summary))
        self._file.flush()

    def close(self, status: Status) -> None:
        self._file.close()


class Comet(Client):
    """Logs to Comet, with all of its automatic capturing turned off."""

    module, package = "comet_ml", "comet-ml"
    environment: ClassVar = {
        "COMET_DISABLE_AUTO_LOGGING": "1",
        "COMET_ERROR_TRACKING_ENABLE": "false",
        "COMET_INTERNAL_REPORTING": "false",
        "LOGNAME": "bertsmith",  # its closing summary would carry the login name
    }
    CAPTURES = (
        "log_code", "log_graph", "log_git_metadata", "log_git_patch", "parse_args", "auto_output_logging",
        "auto_param_logging", "auto_metric_logging", "auto_log_co2", "log_env_details", "log_env_host", "log_env_cpu",
        "log_env_gpu", "log_env_disk", "log_env_network",
    )  # fmt: skip

    def __init__(self, out: Path, options: Mapping[str, str]) -> None:
        import comet_ml

        self._errors = BufferingHandler(capacity=10**6)  # Comet logs most of its failures, and raises few
        self._errors.setLevel(logging.ERROR)
        logging.getLogger("comet_ml").addHandler(self._errors)
        self._key = comet_ml.get_config("comet.api_key")  # which may come from Comet's own file
        settings = comet_ml.ExperimentConfig(name=out.name, **dict.fromkeys(self.CAPTURES, False))
        self._experiment = comet_ml.start(experiment_config=settings)
        self._require(self._experiment.alive)
        self._experiment.log_parameters(options)

    def log(self, points: Sequence[Point]) -> None:
        for name, value, step in points:
            self._experiment.log_metric(name, value, step=step)

    def close(self, status: Status) -> None:
        self._experiment.log_other("status", status)
        delivered = self._experiment.flush()
        self._experiment.end()
        self._require(delivered and not self._errors.buffer)

    def _require(self, success: bool) -> None:
        if not success:
            cause = self._errors.buffer[0].getMessage() if self._errors.buffer else "Not everything arrived"
            raise OSError(cause.replace(self._key, "***") if self._key else cause)


class MLflow(Client):
    """Logs through MlflowClient, which adds none of the user, source and git tags that `mlflow.start_run` does."""

    module, package = "mlflow", "mlflow-skinny"
    environment: ClassVar = {"MLFLOW_DISABLE_TELEMETRY": "true"}
    MAX_NAME_LENGTH, MAX_VALUE_LENGTH = 250, 6000

    def __init__(self, out: Path, options: Mapping[str, str]) -> None:
        if not os.environ.get("MLFLOW_TRACKING_URI"):
            raise OSError("Set MLFLOW_TRACKING_URI to a server or a folder")
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "3")  # its own 7 take four minutes to give up
        os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")  # the only store without a server in mlflow-skinny
        import mlflow
        from mlflow.entities import Param

        self._client, experiment = mlflow.MlflowClient(), os.environ.get("MLFLOW_EXPERIMENT_ID")
        if not experiment:
            experiment = mlflow.set_experiment(os.environ.get("MLFLOW_EXPERIMENT_NAME") or "bertsmith").experiment_id
        self._run = self._client.create_run(experiment, run_name=out.name).info.run_id
        params = [Param(name, value[: self.MAX_VALUE_LENGTH]) for name, value in options.items()]
        self._client.log_batch(self._run, params=params, synchronous=True)

    def log(self, points: Sequence[Point]) -> None:
        from mlflow.entities import Metric

        now = round(1000 * time.time())
        metrics = [Metric(self._sanitize(name), value, now, step) for name, value, step in points]
        self._client.log_batch(self._run, metrics=metrics, synchronous=True)

    def close(self, status: Status) -> None:
        self._client.set_terminated(self._run, status.upper())

    def _sanitize(self, name: str) -> str:
        """Make a metric's name a plain relative path, as MLflow requires. Names can hold users' labels and paths."""
        parts = re.sub(r"[^\w./ -]", "_", name)[: self.MAX_NAME_LENGTH].split("/")
        return "/".join(part for part in parts if part.strip("."))


CLIENTS: dict[Tracker, type[Client]] = {"tensorboard": TensorBoard, "comet": Comet, "mlflow": MLflow}
