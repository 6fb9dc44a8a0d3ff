"""The tasks by name."""

from bertsmith.options import TaskName
from bertsmith.scoring.classification import Classification
from bertsmith.scoring.multilabel import Multilabel
from bertsmith.scoring.regression import Regression
from bertsmith.scoring.tagging import Tagging
from bertsmith.scoring.task import Task

TASKS: dict[TaskName, type[Task]] = {
    "classification": Classification,
    "regression": Regression,
    "multilabel": Multilabel,
    "tagging": Tagging,
}
