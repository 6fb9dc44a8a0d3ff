"""The tasks by name. A task is an entry here and a folder in `tasks`, with a task.py, a head.py and a wording.py."""

from enum import Enum, auto
from typing import Literal


class LabelKind(Enum):
    """What the label of one example is. The readers in `data` know these, and no task."""

    CLASS = auto()
    NUMBER = auto()
    CLASSES = auto()
    TAGS = auto()  # one for each word


TaskName = Literal["classification", "regression", "multilabel", "tagging", "embedding", "ranking"]
# Where several tasks have the same kind of label, the first is the one inferred from a file.
TASKS: dict[TaskName, LabelKind] = {
    "classification": LabelKind.CLASS,
    "regression": LabelKind.NUMBER,
    "multilabel": LabelKind.CLASSES,
    "tagging": LabelKind.TAGS,
    "embedding": LabelKind.NUMBER,  # how alike the two texts of a pair are
    "ranking": LabelKind.NUMBER,  # how well a passage answers its query
}
SearchTask = Literal["embedding", "ranking"]  # any encoder can do the first untrained, and a cross-encoder the second
VECTOR_TASK: SearchTask = "embedding"
RANKING_TASK: SearchTask = "ranking"


def label_kind(task: TaskName | None) -> LabelKind | None:
    """Return a task's kind of label, or None while the task is not known."""
    return None if task is None else TASKS[task]


def gives_vectors(task: TaskName | None) -> bool:
    return task == VECTOR_TASK


def ranks(task: TaskName | None) -> bool:
    return task == RANKING_TASK


def task_for(kind: LabelKind) -> TaskName:
    """Return the task that is inferred for labels of this kind."""
    return next(name for name, own in TASKS.items() if own is kind)


DEFAULT_TASK = task_for(LabelKind.CLASS)
