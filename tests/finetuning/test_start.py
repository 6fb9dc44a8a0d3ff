import math

import pytest

from bertsmith.distributed.world import ALONE
from bertsmith.finetuning.start import default_epochs, default_lr, supervised_lr


@pytest.mark.parametrize(
    ("steps", "score", "epochs"),
    [
        (300, None, 3),
        (300, -0.2, 3),
        (300, math.nan, 3),
        (300, 0.8, 2),
        (320, 0.9, 1.25),
        (500, 1.0, 1),
        (100, 1.0, 3),
        (50, 1.0, 4),
        (2, 0.5, 20),
        (1000, 0.5, 2),
    ],
)
def test_a_good_probe_shortens_a_run_that_has_enough_steps(steps, score, epochs):
    assert default_epochs(steps, score) == epochs


@pytest.mark.parametrize(
    ("width", "head", "lr"),
    [
        (384, "probe", 1.6e-4),
        (384, "trained", 8e-5),
        (384, "random", 2e-4),
        (768, "probe", 5.66e-5),
        (128, "trained", 4e-4),
    ],
)
def test_the_learning_rate_follows_the_width_and_the_head(width, head, lr):
    assert supervised_lr(width, "allreduce", ALONE, head) == pytest.approx(lr, rel=0.01)


def test_without_labels_a_narrow_encoder_learns_at_most_twice_as_fast():
    assert default_lr(128, "allreduce", random_head=False) == pytest.approx(1.6e-4)
