"""How far each rule has gone at a step."""

import math

from bertsmith.compression.recipe.schema import Recipe, Rule, SparsePruning, UnitPruning, WeightQuantization


def has_rules(recipe: Recipe) -> bool:
    return bool(_rules(recipe))


def last_start(recipe: Recipe) -> int:
    """The first step, from 0, at which every rule is in its final form."""
    return max(map(final_step, _rules(recipe)), default=0)


def final_step(rule: Rule) -> int:
    if isinstance(rule, WeightQuantization):
        drops = (rule.start_bits or rule.bits) - rule.bits
        return rule.start + max(rule.period * 2 ** (drops - 1) if drops > 0 else 0, _blended_steps(rule))
    if isinstance(rule, SparsePruning) and rule.end is not None:
        return max(rule.start, rule.end)
    return rule.start


def bits_at(rule: WeightQuantization, step: int) -> int:
    """From the rule's start on."""
    if not rule.start_bits or not rule.period:
        return rule.bits
    return max(rule.bits, rule.start_bits - ((step - rule.start) // rule.period).bit_length())


def float_share_at(rule: WeightQuantization, step: int) -> float:
    if step < rule.start:
        return 1.0
    return 1 - rule.blend * (step - rule.start) if rule.blend and step - rule.start < _blended_steps(rule) else 0.0


def keep_at(rule: SparsePruning | UnitPruning, step: int) -> float:
    """The ramp is cubic (Zhu and Gupta 2017): most goes early, while there is time to recover."""
    if step < rule.start:
        return 1.0
    if step >= (end := final_step(rule)):
        return rule.keep
    assert isinstance(rule, SparsePruning)
    progress = (step - rule.start) // rule.stride * rule.stride / (end - rule.start)
    return 1 - (1 - rule.keep) * (1 - (1 - progress) ** 3)


def rounded_up(x: float) -> int:
    """0.07 * 100 is 7, whatever floats make of it."""
    return math.ceil(round(x, 6))


def _blended_steps(rule: WeightQuantization) -> int:
    return rounded_up(1 / rule.blend) if rule.blend else 0


def _rules(recipe: Recipe) -> tuple[Rule, ...]:
    quantization = (*recipe.weight_quantization, *recipe.activation_quantization)
    return (*quantization, *recipe.sparse_pruning, *recipe.row_pruning, *recipe.head_pruning)
