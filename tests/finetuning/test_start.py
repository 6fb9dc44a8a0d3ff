import math

import pytest

from bertsmith.finetuning.start import default_epochs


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
