import pytest
import torch

from bertsmith.compression.qat.masks import SparsePruner, top_mask
from bertsmith.compression.qat.quantizers import RunningRange, WeightQuantizer, update_ranges
from bertsmith.compression.qat.schedules import bits_at, float_share_at, has_rules, keep_at, last_rule_step
from bertsmith.compression.recipe.schema import ActivationQuantization, Recipe, SparsePruning, WeightQuantization
from bertsmith.distributed.world import ALONE, World
from bertsmith.model.rounding import Rounding

ALL = {"modules": (".",)}
ROW = [-4.0, -0.9, 0.0, 0.6, 2.5, 4.0]  # the mean magnitude is 2


def quantized(matrix, step=0, training=False, **settings):
    return WeightQuantizer(WeightQuantization(**ALL, **settings), by_row=False)(matrix, step, training=training)


@pytest.mark.parametrize(
    ("settings", "row", "expected"),
    [
        ({"bits": 1}, ROW, [-2, -2, 2, 2, 2, 2]),
        ({"bits": 2}, ROW, [-3.5, 0, 0, 0, 3.5, 3.5]),
        ({"bits": 3}, ROW, [-4, -1, 0, 1, 2, 3]),
        ({"bits": 3, "symmetric": False}, [-1.2, -0.4, 0, 0.6, 3.4, 6.8], [-1, 0, 0, 1, 3, 6]),
        ({"bits": 8}, [-128, -0.6, 0, 1.4, 99.7, 128], [-128, -1, 0, 1, 100, 127]),
    ],
)
def test_each_group_is_quantized_by_itself_with_straight_gradients(settings, row, expected):
    sizes = torch.tensor([[1.0], [0.0], [0.25]])
    matrix = (sizes * torch.tensor(row)).view(2, 9).requires_grad_()
    result = quantized(matrix, groups=3, **settings)
    torch.testing.assert_close(result, (sizes * torch.tensor(expected)).view(2, 9))
    result.backward(upstream := torch.randn(2, 9))
    assert torch.equal(matrix.grad, upstream)


def test_stochastic_rounding_is_unbiased_and_only_for_training():
    torch.manual_seed(0)
    matrix = torch.tensor([[-4.0] + [1.25] * 4000])
    drawn = quantized(matrix, bits=3, stochastic=True, training=True)[0, 1:]
    assert set(drawn.tolist()) == {1, 2}
    assert drawn.mean() == pytest.approx(1.25, abs=0.03)
    assert set(quantized(matrix, bits=3, stochastic=True)[0, 1:].tolist()) == {1}


def test_bits_fall_after_doubling_periods():
    rule = WeightQuantization(**ALL, bits=4, start_bits=7, period=2, start=10)
    assert [bits_at(rule, step) for step in range(10, 20)] == [7, 7, 6, 6, 5, 5, 5, 5, 4, 4]
    assert last_rule_step(Recipe(weight_quantization=(rule,))) == 18
    matrix = torch.tensor([ROW])
    torch.testing.assert_close(quantized(matrix, bits=4, start_bits=32, period=1), matrix)


def test_the_float_weights_fade_out():
    rule = WeightQuantization(**ALL, bits=1, blend=0.4, start=1)
    assert [float_share_at(rule, step) for step in range(5)] == pytest.approx([1, 1, 0.6, 0.2, 0])
    assert last_rule_step(Recipe(weight_quantization=(rule,))) == 4
    torch.testing.assert_close(quantized(torch.tensor([[1.0, -3]]), 1, bits=1, blend=0.5), torch.tensor([[1.5, -2.5]]))


def test_sparsity_rises_in_strides():
    rule = SparsePruning(**ALL, keep=0.2, start=1, end=5, stride=2)
    assert [keep_at(rule, step) for step in range(7)] == pytest.approx([1, 1, 1, 0.3, 0.3, 0.2, 0.2])
    assert (last_rule_step(Recipe(sparse_pruning=(rule,))), has_rules(Recipe(sparse_pruning=(rule,)))) == (5, True)
    assert (last_rule_step(Recipe()), has_rules(Recipe())) == (0, False)


def test_activations_have_a_range_per_token_or_a_fixed_one():
    x = torch.tensor([[-4, 0.6, 2.4], [0, 0, 0], [0.2, 1.1, 2]])
    assert Rounding(3, True)(x).tolist() == [[-4, 1, 2], [0, 0, 0], [0, 1, 1.5]]
    assert Rounding(3, False)(x[2:]).tolist() == [[0.25, 1, 1.75]]
    assert Rounding(3, False, (-1, 3))(x).tolist() == [[-1, 0.5, 2.5], [0, 0, 0], [0, 1, 2]]
    assert Rounding(8, True)(x.half()).isfinite().all()


def test_a_running_range_follows_the_extremes_of_each_step_in_all_processes():
    class FirstOfTwo(World):
        def sum_on_device(self, table):
            return table + torch.tensor([[[0, 0]], [[41, 0]]])

    running = RunningRange(ActivationQuantization(**ALL, static=True), torch.device("cpu"))

    def step(*micro_batches, world=ALONE):
        for values in micro_batches:
            running.observe(torch.tensor([values]))
        update_ranges([running], world)
        return running.reach.tolist()

    assert step([-1.0, 0.5], [0.5, 2.0]) == [1, 2]
    assert step([torch.inf, 0.0]) == step([torch.nan, 0.0]) == step() == [1, 2]
    assert step([-3.0, 22.0], world=FirstOfTwo(size=2)) == pytest.approx([3, 3])
    running.eval()
    assert step([-99.0, 99.0]) == pytest.approx([3, 3])


def test_the_kept_count_is_exact_among_ties():
    assert top_mask(torch.tensor([1.0, 0, 1, 2, 1]), 0.5).tolist() == [True, False, True, True, False]
    assert top_mask(torch.zeros(100), 0.07).sum() == 7


@pytest.mark.parametrize("method", ["l1", "topk", "snip_momentum"])
@pytest.mark.parametrize(
    ("block", "keep", "expected"),
    [
        ("1x1", 0.5, [[0, 1, 1, 1], [0, 0, 0, 1]]),
        ("2x1", 0.5, [[0, 0, 1, 1], [0, 0, 1, 1]]),
        ("4x1", 0.25, [[0, 0, 0, 1], [0, 0, 0, 1]]),
        ("2:4", 0.5, [[0, 0, 1, 1], [1, 0, 0, 1]]),
        ("2:4", 0.625, [[0, 1, 1, 1], [1, 0, 0, 1]]),
    ],
)
def test_masks_start_from_magnitudes(method, block, keep, expected):
    matrix = torch.tensor([[1.0, -6, 7, 8], [4, 2, -3, 5]])
    pruner = SparsePruner(SparsePruning(**ALL, keep=keep, method=method, block=block), "", matrix)
    assert pruner.mask(0).tolist() == expected


@pytest.mark.parametrize("loss_scale", [1, 65536])
def test_snip_keeps_what_the_loss_depends_on_and_then_stands_still(loss_scale):
    matrix = torch.tensor([[1.0, 3.0]])
    pruner = SparsePruner(SparsePruning(**ALL, keep=0.5, method="snip_momentum", start=7), "", matrix)
    gradients = [None, [torch.inf, 1], [0, 0], *[[1, 0]] * 4, *[[0, 1]] * 20]
    for step, gradient in enumerate(gradients):
        matrix.grad = gradient and torch.tensor([gradient], dtype=torch.float32) * loss_scale
        pruner.before_update(matrix, step)
    assert pruner.scores[0].tolist() == pytest.approx([2 - 1.5 * 0.9**4, 1.5 * 0.9**4])
    assert pruner.mask(99).tolist() == [[1, 0]]
