from dataclasses import replace

import numpy as np
import pytest
import yaml

import bertsmith
from bertsmith.compression.distill.data import TokenNoise
from bertsmith.data.tokens import tokenize
from tests import tiny

TOKENS = tokenize(tiny.tokenizer("bert").backend_tokenizer, tiny.pairs(300))
ROWS = np.arange(len(TOKENS))
NOISE = TokenNoise(TOKENS, 0.2, seed=0)


def test_its_share_of_the_text_becomes_other_pieces_of_the_data():
    found, special = NOISE.apply(TOKENS, ROWS, 0).ids, TOKENS.ids <= 2
    assert (found[special] == TOKENS.ids[special]).all() and set(found[~special]) == set(TOKENS.ids[~special])
    assert (found != TOKENS.ids)[~special].mean() == pytest.approx(0.2 * 19 / 20, abs=0.015)
    assert (found != NOISE.apply(TOKENS, ROWS, 1).ids).any()


def test_a_row_gets_the_same_in_any_batch_and_any_vocabulary():
    whole, some = NOISE.apply(TOKENS, ROWS, 5), np.array([7, 3])
    assert (NOISE.apply(TOKENS, some, 5).ids == whole.take(some).ids).all()
    assert (NOISE.apply(replace(TOKENS, ids=TOKENS.ids + 100), ROWS, 5).ids == whole.ids + 100).all()


def test_it_is_the_default_and_a_recipe_can_ask_for_it(tuned, table, tmp_path):
    bertsmith.compress(tuned, table, out=tmp_path / "default", method="prune", max_drop=100, steps=2)
    assert yaml.safe_load((tmp_path / "default/recipe.yaml").read_text())["distillation"]["noise"] == 0.1
    losses = []
    for share in (0, 0.5):
        (recipe := tmp_path / "recipe.yaml").write_text(f"layers: [0]\ndistillation: {{mode: logits, noise: {share}}}")
        bertsmith.compress(tuned, table, out=tmp_path / str(share), recipe=recipe, steps=1)
        losses.append(yaml.safe_load((tmp_path / str(share) / "metrics.jsonl").read_text())["loss"])
    assert losses[1] != pytest.approx(losses[0], rel=0.01)  # the rows and the weights are the same
    with pytest.raises(bertsmith.InputError, match="noise needs one teacher"):
        bertsmith.compress(tuned, table, out=tmp_path / "two", recipe=recipe, teacher=tuned, steps=1)
