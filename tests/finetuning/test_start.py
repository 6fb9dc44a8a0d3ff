import math
from functools import partial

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
    ("width", "supervised", "lr"), [(384, True, 8e-5), (768, True, 2.83e-5), (128, True, 4e-4), (128, False, 1.6e-4)]
)
def test_the_learning_rate_follows_the_width(width, supervised, lr):
    choose = partial(supervised_lr, world=ALONE) if supervised else default_lr
    assert choose(width, "allreduce", random_head=False) == pytest.approx(lr, rel=0.01)
