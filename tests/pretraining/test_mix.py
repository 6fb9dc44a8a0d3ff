from collections import Counter

import numpy as np
import pytest

from bertsmith import InputError
from bertsmith.options import ObjectiveOptions
from bertsmith.pretraining.objectives.mix import ObjectiveMix, continual_budgets
from bertsmith.training.job import Step, TrainingState


def steps(objectives, schedule, total, sizes=(1,), **more):
    """The objectives and tokens of each."""
    mix = ObjectiveMix.of(ObjectiveOptions(objectives=objectives, task_schedule=schedule, **more))
    so_far, rng, taken = TrainingState(planned_tokens=total), np.random.default_rng(0), []
    while so_far.done < total:
        taken.append((mix.tasks(so_far, rng), int(rng.choice(sizes))))
        so_far.count(Step([], 1, taken[-1][1], taken[-1][0]))
    return taken


def names(*arguments, **more):
    return [",".join(tasks) for tasks, _ in steps(*arguments, **more)]


def test_sum_has_all_and_those_that_shape_a_row_take_turns():
    assert names("mlm,nsp,tf,so,sc", "sum", 4) == ["mlm,nsp,tf", "mlm,tf,so", "mlm,tf,sc", "mlm,nsp,tf"]


def test_incremental_adds_a_task_in_each_stage():
    assert names("mlm,tf,cap", "incremental", 4) == ["mlm,tf"] * 2 + ["mlm,tf,cap"] * 2
    assert names("mlm,tf,cap", "incremental", 3, always_mlm=False) == ["mlm", "mlm,tf", "mlm,tf,cap"]


def test_alternating_takes_turns():
    assert names("tf,mlm,rg", "alternating", 3) == ["tf,mlm", "mlm,rg", "tf,mlm"]
    assert names("tf,mlm,rg", "alternating", 3, always_mlm=False) == ["tf", "mlm", "rg"]
    assert names("mlm", "alternating", 2) == ["mlm", "mlm"]


def test_continual_spends_its_budgets():
    budgets = [[2000, 0, 0], [1000, 3000, 0], [1000, 1000, 4000]]
    assert continual_budgets(3, 12_000).tolist() == budgets
    taken = names("mlm,rg,so,tf", "continual", 12_000)
    for stage, budget in zip((taken[:2000], taken[2000:6000], taken[6000:]), budgets, strict=True):
        assert [stage.count(f"mlm,{name}") for name in ("rg", "so", "tf")] == budget
    assert 200 < taken[2000:3000].count("mlm,rg") < 300  # drawn in proportion, not one after the other


def test_continual_stays_within_a_step_of_its_budgets_when_steps_differ():
    spent = Counter()
    for (task,), tokens in steps("rg,so,tf", "continual", 12_000, sizes=range(20, 90)):
        spent[task] += tokens
    assert all(abs(tokens - 4000) < 2 * 90 for tokens in spent.values())


def test_objectives_as_people_type_them():
    mix = ObjectiveMix.of(ObjectiveOptions(objectives=[" MLM, tf-idf : 0.5,", "so"]))
    assert mix.weights == {"mlm": 1, "tf_idf": 0.5, "so": 1}


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"objectives": "mlm,nps"}, "no objective 'nps'"),
        ({"objectives": "mlm,mlm"}, "twice"),
        ({"objectives": ","}, "names none"),
        *(({"objectives": f"mlm:{weight}"}, "above 0") for weight in ("0", "-1", "x", "nan", "inf", "")),
        ({"objectives": "mlm,so,nsp,rg"}, "nsp and rg cannot share a step"),
        ({"objectives": "fs,sd", "task_schedule": "incremental"}, "sd and fs cannot share a step"),
        ({"objectives": "so", "no_aux": True}, "lacks it"),
        ({"objectives": "mlm,so", "no_aux": True, "always_mlm": False}, "on every step"),
        ({"objectives": "so", "always_mlm": True}, "lacks it"),
    ],
)
def test_an_unsound_mix_is_refused_with_the_reason(given, message):
    with pytest.raises(InputError, match=message):
        ObjectiveMix.of(ObjectiveOptions(**given))
