"""The tasks by name."""

from bertsmith.options import TaskName
from bertsmith.tasks.base import Task
from bertsmith.tasks.classification.task import Classification
from bertsmith.tasks.multilabel.task import Multilabel
from bertsmith.tasks.regression.task import Regression
from bertsmith.tasks.tagging.task import Tagging

TASKS: dict[TaskName, type[Task]] = {
    "classification": Classification,
    "regression": Regression,
    "multilabel": Multilabel,
    "tagging": Tagging,
}
