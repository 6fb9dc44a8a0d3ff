"""Which modules each rule acts on, and every reason why it cannot."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from bertsmith.compression.qat.masks import block_sizes
from bertsmith.compression.recipe.schema import (
    ActivationQuantization,
    HeadPruning,
    Recipe,
    Rule,
    SparsePruning,
    UnitPruning,
    WeightQuantization,
)
from bertsmith.errors import InputError
from bertsmith.model.classifier import Classifier
from bertsmith.model.encoder import Embedding, Linear
from bertsmith.model.io.config import ModelConfig
from bertsmith.model.io.families import Family
from bertsmith.model.spec import Spec

R = TypeVar("R", bound=Rule)

# The linear layers that a rule may name, of which the first stands for the sublayer, and those that follow them.
OF_NEURONS = ("feed_forward.input", "feed_forward.gate"), ("feed_forward.output",)
OF_HEADS = ("attention.output",), ("attention.query", "attention.key", "attention.value")


@dataclass(frozen=True)
class Module:
    name: str
    stock_name: str
    size: int
    is_linear: bool


def check_rules(recipe: Recipe, config: ModelConfig, classes: int) -> None:
    """`config` is that of the model on which the rules will act: after any layer reduction."""
    Targets(recipe, config.spec, classes, config.family)


class Targets:
    """For each kind of rule, the rule of each module that has one. Emptied modules have none."""

    def __init__(self, recipe: Recipe, spec: Spec, classes: int, family: Family) -> None:
        self._spec = spec
        self._modules = [
            Module(name, family.stock_module(name, per_token=spec.per_token), each.weight.numel(), type(each) is Linear)
            for name, each in Classifier(spec, classes).named_modules()
            if isinstance(each, Linear | Embedding)
        ]
        self._linears = [module for module in self._modules if module.is_linear]
        self.weights = _claimed("weight_quantization", recipe.weight_quantization, self._of_weights)
        self.activations = _claimed("activation_quantization", recipe.activation_quantization, self._of_activations)
        self.sparse = _claimed("sparse_pruning", recipe.sparse_pruning, self._of_sparse)
        rows = _claimed("row_pruning", recipe.row_pruning, lambda rule: self._of_units(rule, *OF_NEURONS))
        self.units = rows | _claimed("head_pruning", recipe.head_pruning, self._of_heads)

    def _of_weights(self, rule: WeightQuantization) -> list[Module]:
        if rule.bits <= 2 and not rule.symmetric:
            raise InputError("1 and 2 bits are always symmetric. Make the rule symmetric, or give it 3 bits or more")
        if rule.start_bits and rule.start_bits < rule.bits:
            raise InputError(
                f"bits only fall, so they cannot go from {rule.start_bits} to {rule.bits}. Raise start_bits"
            )
        modules = _matching(rule.modules, self._modules, "linear layer or embedding")
        for module in modules:
            if module.is_linear and module.size % rule.groups:
                raise InputError(
                    f"{rule.groups} groups do not divide the {module.size:,} weights of {module.stock_name}. "
                    f"Give a number that does, such as a divisor of the hidden size, {self._spec.hidden_size}"
                )
        return modules

    def _of_activations(self, rule: ActivationQuantization) -> list[Module]:
        if rule.bits < 2:
            raise InputError("1 bit would leave activations a single level beside 0. Give 2 to 8 bits")
        return _matching(rule.modules, self._linears)

    def _of_sparse(self, rule: SparsePruning) -> list[Module]:
        if rule.end is not None and rule.end < rule.start:
            raise InputError(f"it would end at step {rule.end}, before its start at {rule.start}. Give a later end")
        n, m = block_sizes(rule)
        if ":" in rule.block and n >= m:
            raise InputError(f"block {rule.block} would prune {n} of every {m} weights. Give fewer, as in 2:4")
        if ":" in rule.block and rule.keep < 1 - n / m - 1e-3:
            raise InputError(
                f"block {rule.block} prunes at most {n} of every {m} weights, so it cannot keep only {rule.keep:g}. "
                f"Keep at least {1 - n / m:.3g}"
            )
        excluded = _matching(rule.excluded, self._modules, "linear layer or embedding")
        if modules := [module for module in _matching(rule.modules, self._linears) if module not in excluded]:
            return modules
        raise InputError(f"{list(rule.excluded)} exclude all that {list(rule.modules)} match. Exclude less")

    def _of_heads(self, rule: HeadPruning) -> list[Module]:
        modules = self._of_units(rule, *OF_HEADS)
        hidden_size, head_size = self._spec.hidden_size, self._spec.head_size
        unpruned, present = hidden_size // head_size, {module.size // (hidden_size * head_size) for module in modules}
        if rule.num_heads not in (None, unpruned) and present != {rule.num_heads}:
            raise InputError(f"num_heads is {rule.num_heads}, but this model was built with {unpruned}. Give that")
        return modules

    def _of_units(self, rule: UnitPruning, leaders: tuple[str, ...], followers: tuple[str, ...]) -> list[Module]:
        self._matching_only(rule.related, followers, "does not follow what is pruned")
        named = self._matching_only(rule.modules, leaders, "cannot be sliced this way")
        standing_for = {module.name.replace(leaders[-1], leaders[0]) for module in named}
        return [module for module in self._linears if module.name in standing_for]

    def _matching_only(self, patterns: Sequence[str], kinds: tuple[str, ...], fault: str) -> list[Module]:
        allowed = [module for module in self._linears if module.name.endswith(kinds)]
        for pattern in patterns:
            for module in _matching([pattern], self._linears):
                if module not in allowed:
                    raise InputError(
                        f"the pattern '{pattern}' matches {module.stock_name}, which {fault}. "
                        f"Match only {_listed(allowed)}"
                    )
        return _matching(patterns, allowed)


def _claimed(block: str, rules: Sequence[R], modules_of: Callable[[R], list[Module]]) -> dict[Module, R]:
    claims: dict[Module, R] = {}
    for rule in rules:
        try:
            modules = modules_of(rule)
        except InputError as error:
            raise InputError(f"The recipe's {block}: {error}.") from error
        for module in modules:
            if module in claims:
                raise InputError(
                    f"The recipe's {block}: {module.stock_name} is matched both by {list(claims[module].modules)} and "
                    f"by {list(rule.modules)}. Narrow the patterns, so that each module has one rule."
                )
            claims[module] = rule
    return {module: rule for module, rule in claims.items() if module.size}


def _matching(patterns: Iterable[str], modules: list[Module], kind: str = "linear layer") -> list[Module]:
    matched = set()
    for pattern in patterns:
        try:
            hits = {module for module in modules if re.search(pattern, module.stock_name)}
        except re.error as error:
            raise InputError(f"the pattern '{pattern}' is no regular expression ({error}). Correct it") from error
        if not hits:
            raise InputError(f"the pattern '{pattern}' matches no {kind}. This model has {_listed(modules)}")
        matched |= hits
    return [module for module in modules if module in matched]


def _listed(modules: list[Module]) -> str:
    layers = [int(found[1]) for module in modules if (found := re.search(r"\.(\d+)\.", module.stock_name))]
    names = dict.fromkeys(re.sub(r"\.\d+\.", ".N.", module.stock_name) for module in modules)
    return f"{', '.join(names)}, with N from 0 to {max(layers)}"
