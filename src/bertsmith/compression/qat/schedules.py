"""The rules' schedules: the bits, the float share and the density at each step."""

import math

from bertsmith.compression.recipe.schema import Recipe, Rule, SparsePruning, UnitPruning, WeightQuantization


def has_rules(recipe: Recipe) -> bool:
    return bool(_rules(recipe))


def last_rule_step(recipe: Recipe) -> int:
    """Return the first step, from 0, at which every rule is in its final form."""
    return max(map(final_step, _rules(recipe)), default=0)


def final_step(rule: Rule) -> int:
    """Return the first step at which a rule is in its final form."""
    if isinstance(rule, WeightQuantization):
        drops = (rule.start_bits or rule.bits) - rule.bits
        return rule.start + max(rule.period * 2 ** (drops - 1) if drops > 0 else 0, _blended_steps(rule))
    if isinstance(rule, SparsePruning) and rule.end is not None:
        return max(rule.start, rule.end)
    return rule.start


def bits_at(rule: WeightQuantization, step: int) -> int:
    """Return the bit width at a step that is not before the rule's start."""
    if not rule.start_bits or not rule.period:
        return rule.bits
    return max(rule.bits, rule.start_bits - ((step - rule.start) // rule.period).bit_length())


def float_share_at(rule: WeightQuantization, step: int) -> float:
    """Return the share of the float weights in their blend with the quantized ones."""
    if step < rule.start:
        return 1.0
    return 1 - rule.blend * (step - rule.start) if rule.blend and step - rule.start < _blended_steps(rule) else 0.0


def keep_at(rule: SparsePruning | UnitPruning, step: int) -> float:
    """Return the kept share, on a cubic ramp (Zhu and Gupta 2017) that prunes most while there is time to recover."""
    if step < rule.start:
        return 1.0
    if step >= (end := final_step(rule)):
        return rule.keep
    assert isinstance(rule, SparsePruning)
    progress = (step - rule.start) // rule.stride * rule.stride / (end - rule.start)
    return 1 - (1 - rule.keep) * (1 - (1 - progress) ** 3)


def ceil_robust(x: float) -> int:
    """Round up, ignoring floating-point error: 0.07 * 100 gives 7."""
    return math.ceil(round(x, 6))


def _blended_steps(rule: WeightQuantization) -> int:
    return ceil_robust(1 / rule.blend) if rule.blend else 0


def _rules(recipe: Recipe) -> tuple[Rule, ...]:
    quantization = (*recipe.weight_quantization, *recipe.activation_quantization)
    return (*quantization, *recipe.sparse_pruning, *recipe.row_pruning, *recipe.head_pruning)
