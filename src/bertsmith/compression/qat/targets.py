"""Resolves each rule's patterns to modules, and refuses rules that do not fit the model."""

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
from bertsmith.registry import gives_vectors

R = TypeVar("R", bound=Rule)

# The linear layers that a rule's `modules` may name (the first stands for the sublayer), and those for `related`.
NEURON_LAYERS = ("feed_forward.input", "feed_forward.gate"), ("feed_forward.output",)
HEAD_LAYERS = ("attention.output",), ("attention.query", "attention.key", "attention.value")


@dataclass(frozen=True)
class TargetModule:
    name: str
    stock_name: str
    size: int
    is_linear: bool


def check_rules(recipe: Recipe, config: ModelConfig, classes: int) -> None:
    """Refuse rules that do not fit the model. `config` is the model's after any layer reduction."""
    Targets(recipe, config.spec, classes, config.family)


class Targets:
    """Maps modules to their rule, for each kind of rule. Modules that pruning has emptied are left out."""

    def __init__(self, recipe: Recipe, spec: Spec, classes: int, family: Family) -> None:
        self._spec = spec
        self._modules = [
            TargetModule(
                name, family.stock_module(name, per_token=spec.per_token), each.weight.numel(), type(each) is Linear
            )
            for name, each in Classifier(spec, classes).named_modules()
            if isinstance(each, Linear | Embedding) and (name.startswith("encoder.") or not gives_vectors(spec.task))
        ]
        self._linears = [module for module in self._modules if module.is_linear]
        self.weights = _assign_rules("weight_quantization", recipe.weight_quantization, self._weight_modules)
        self.activations = _assign_rules(
            "activation_quantization", recipe.activation_quantization, self._activation_modules
        )
        self.sparse = _assign_rules("sparse_pruning", recipe.sparse_pruning, self._sparse_modules)
        rows = _assign_rules("row_pruning", recipe.row_pruning, lambda rule: self._unit_modules(rule, *NEURON_LAYERS))
        self.units = rows | _assign_rules("head_pruning", recipe.head_pruning, self._head_modules)

    def _weight_modules(self, rule: WeightQuantization) -> list[TargetModule]:
        if rule.bits <= 2 and not rule.symmetric:
            raise InputError("1 and 2 bits are always symmetric. Make the rule symmetric, or give it 3 bits or more")
        modules = _match(rule.modules, self._modules, "linear layer or embedding")
        for module in modules:
            if module.is_linear and module.size % rule.groups:
                raise InputError(
                    f"{rule.groups} groups do not divide the {module.size:,} weights of {module.stock_name}. "
                    f"Give a number that does, such as a divisor of the hidden size, {self._spec.hidden_size}"
                )
        return modules

    def _activation_modules(self, rule: ActivationQuantization) -> list[TargetModule]:
        if rule.bits < 2:
            raise InputError("1 bit would leave activations a single level beside 0. Give 2 to 8 bits")
        return _match(rule.modules, self._linears)

    def _sparse_modules(self, rule: SparsePruning) -> list[TargetModule]:
        n, m = block_sizes(rule)
        if ":" in rule.block and rule.keep < 1 - n / m - 1e-3:
            raise InputError(
                f"block {rule.block} prunes at most {n} of every {m} weights, so it cannot keep only {rule.keep:g}. "
                f"Keep at least {1 - n / m:.3g}"
            )
        excluded = _match(rule.excluded, self._modules, "linear layer or embedding")
        if modules := [module for module in _match(rule.modules, self._linears) if module not in excluded]:
            return modules
        raise InputError(f"{list(rule.excluded)} exclude all that {list(rule.modules)} match. Exclude less")

    def _head_modules(self, rule: HeadPruning) -> list[TargetModule]:
        modules = self._unit_modules(rule, *HEAD_LAYERS)
        hidden_size, head_size = self._spec.hidden_size, self._spec.head_size
        unpruned, present = hidden_size // head_size, {module.size // (hidden_size * head_size) for module in modules}
        if rule.num_heads not in (None, unpruned) and present != {rule.num_heads}:
            raise InputError(f"num_heads is {rule.num_heads}, but this model was built with {unpruned}. Give that")
        return modules

    def _unit_modules(
        self, rule: UnitPruning, kinds: tuple[str, ...], related_kinds: tuple[str, ...]
    ) -> list[TargetModule]:
        self._match_only(rule.related, related_kinds, "does not follow what is pruned")
        named = self._match_only(rule.modules, kinds, "cannot be sliced this way")
        names = {module.name.replace(kinds[-1], kinds[0]) for module in named}
        return [module for module in self._linears if module.name in names]

    def _match_only(self, patterns: Sequence[str], kinds: tuple[str, ...], problem: str) -> list[TargetModule]:
        """Match linear layers, and refuse a pattern that also matches one whose name does not end in `kinds`."""
        allowed = [module for module in self._linears if module.name.endswith(kinds)]
        for pattern in patterns:
            for module in _match([pattern], self._linears):
                if module not in allowed:
                    raise InputError(
                        f"the pattern '{pattern}' matches {module.stock_name}, which {problem}. "
                        f"Match only {_format_names(allowed)}"
                    )
        return _match(patterns, allowed)


def _assign_rules(
    block: str, rules: Sequence[R], modules_of: Callable[[R], list[TargetModule]]
) -> dict[TargetModule, R]:
    """Map each module to the rule that matches it, and refuse a module that two rules match."""
    assigned: dict[TargetModule, R] = {}
    for rule in rules:
        try:
            modules = modules_of(rule)
        except InputError as error:
            raise InputError(f"The recipe's {block}: {error}.") from error
        for module in modules:
            if module in assigned:
                raise InputError(
                    f"The recipe's {block}: {module.stock_name} is matched both by {list(assigned[module].modules)} "
                    f"and by {list(rule.modules)}. Narrow the patterns, so that each module has one rule."
                )
            assigned[module] = rule
    return {module: rule for module, rule in assigned.items() if module.size}


def _match(patterns: Iterable[str], modules: list[TargetModule], kind: str = "linear layer") -> list[TargetModule]:
    matched = set()
    for pattern in patterns:
        hits = {module for module in modules if re.search(pattern, module.stock_name)}
        if not hits:
            raise InputError(f"the pattern '{pattern}' matches no {kind}. This model has {_format_names(modules)}")
        matched |= hits
    return [module for module in modules if module in matched]


def _format_names(modules: list[TargetModule]) -> str:
    layers = [int(match[1]) for module in modules if (match := re.search(r"\.(\d+)\.", module.stock_name))]
    names = dict.fromkeys(re.sub(r"\.\d+\.", ".N.", module.stock_name) for module in modules)
    return f"{', '.join(names)}, with N from 0 to {max(layers)}"
