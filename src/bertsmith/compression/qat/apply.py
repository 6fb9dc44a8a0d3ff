"""A recipe's rules at work on one network."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from bertsmith.compression.qat.masks import SparsePruner, UnitPruner
from bertsmith.compression.qat.quantizers import Quantizer, RunningRange, advance
from bertsmith.compression.qat.schedules import last_start
from bertsmith.compression.qat.targets import Targets
from bertsmith.compression.recipe.schema import Recipe
from bertsmith.distributed.world import ALONE, World
from bertsmith.model.classifier import Classifier
from bertsmith.model.encoder import FakeQuantizer, Sublayer
from bertsmith.model.io.compact import Compact
from bertsmith.model.io.families import Family
from bertsmith.model.io.folder import Model
from bertsmith.model.packed import Packed
from bertsmith.model.rounding import Rounding, linears
from bertsmith.onnx_export.int8 import in_int8, largest_integers, rounded_rows, token_ranges
from bertsmith.options import Processor


class Rules(nn.Module):
    """The network keeps its float weights, and `weights` gives what stands in for them in a forward pass.

    A matrix is quantized whole, as in DeepSpeed, then masked, then rounded as the int8 graph would round it.
    From construction until `clean`, the network's linear layers have only the rounders that these rules give them.
    """

    def __init__(
        self,
        recipe: Recipe,
        network: Classifier,
        family: Family,
        *,
        int8_from: int | None = None,
        processor: Processor = "any",
    ) -> None:
        super().__init__()
        self._held = (network,)  # in a tuple, where nn.Module does not look for weights
        self._linears = linears(network)
        self._final_step, self._int8_from = last_start(recipe), int8_from
        self._int8_inputs, self._int8_weights = token_ranges(network), largest_integers(network, processor)

        targets = Targets(recipe, network.spec, network.head.out_features, family)
        self._quantizers = {
            f"{module.name}.weight": Quantizer(rule, by_row=not module.is_linear)
            for module, rule in targets.weights.items()
        }
        self._sparse = {
            (name := f"{module.name}.weight"): SparsePruner(rule, name, network.get_parameter(name))
            for module, rule in targets.sparse.items()
        }
        self._units = []
        for module, rule in targets.units.items():
            sublayer = network.get_submodule(name := module.name.rpartition(".")[0])
            assert isinstance(sublayer, Sublayer)
            self._units.append(UnitPruner(rule, name, sublayer))
        self._activations = {module.name: rule for module, rule in targets.activations.items()}
        self._ranges = {
            name: RunningRange(rule, network.device) for name, rule in self._activations.items() if rule.static
        }
        self.states = nn.ModuleList([*self._sparse.values(), *self._units, *self._ranges.values()])
        self.at(0)

    @property
    def _network(self) -> Classifier:
        return self._held[0]

    @property
    def _simulates_int8(self) -> bool:
        return self._int8_from is not None and self._step >= self._int8_from

    def at(self, step: int) -> None:
        self._step = step
        for name, linear in self._linears.items():
            if linear.fake_quantizers != (fake_quantizers := self._rounders(name)):
                linear.fake_quantizers = fake_quantizers

    def as_cleaned(self) -> None:
        """From now on every rule is in its final form, and int8 is left to the graph."""
        self._int8_from = None
        self.at(self._final_step)

    def weights(self) -> dict[str, Tensor]:
        """Only those that differ from the network's, by its names. Call it outside `functional_call`."""
        step, changed = self._step, dict[str, Tensor]()

        def current(name: str) -> Tensor:
            return changed[name] if name in changed else self._network.get_parameter(name)

        for name, quantizer in self._quantizers.items():
            if step >= quantizer.rule.start:
                changed[name] = quantizer(current(name), step, training=self.training)
        for name, sparse in self._sparse.items():
            if sparse.acts_at(step):
                changed[name] = current(name) * sparse.mask(step)
        for units in self._units:
            if units.acts_at(step):
                changed |= {name: current(name) * mask for name, mask in units.masks(step).items()}
        if self._simulates_int8:
            for name, largest in self._int8_weights.items():
                if not (name in self._quantizers and self._quantizers[name].is_coarse(step)):
                    changed[name] = rounded_rows(current(name), largest)
        return changed

    def before_update(self, world: World) -> None:
        """Once a step, after its backward passes, in every process."""
        for pruner in (*self._sparse.values(), *self._units):
            pruner.before_update(self._network.get_parameter(pruner.judged), self._step, world)
        advance(list(self._ranges.values()), world)

    @torch.no_grad()
    def calibrate(self, batches: Sequence[Packed]) -> None:
        """Sets each static range to the extremes in `batches`, under the final form of the other rules."""
        if not self._ranges:
            return
        step, training, network_training = self._step, self.training, self._network.training
        self._network.eval()
        self.eval().at(max(step, self._final_step))
        for running in self._ranges.values():
            running.train().take_seen()
            running.reach.zero_()
        weights = self.weights()
        for batch in batches:
            torch.func.functional_call(self._network, weights, batch)
        advance(list(self._ranges.values()), ALONE)
        self._network.train(network_training)
        self.train(training).at(step)

    @torch.no_grad()
    def clean(self, model: Model) -> Model:
        """`model` with the network's weights, and the final form of every rule made real."""
        cuts = {name: cut for units in self._units for name, cut in units.cuts(self._final_step).items()}
        weights, compact = {}, {}
        for name, weight in self._network.state_dict().items():
            if packed := self._compact(name, weight, cuts.get(name)):
                compact[name] = packed
            weights[name] = packed.expanded() if packed else _sliced(weight, cuts.get(name)).cpu()
        for linear in self._linears.values():
            linear.fake_quantizers = ()

        spec = model.config.spec
        columns = [weights[name].shape[1] for name in weights if name.endswith(".output.weight")]
        spec = replace(spec, heads=tuple(n // spec.head_size for n in columns[0::2]), widths=tuple(columns[1::2]))
        rounding = {name: each for name in self._activations if (each := self._final_rounding(name))}
        config = replace(model.config, spec=spec, rounding=rounding)
        return replace(model, config=config, weights=weights, compact=compact)

    def _rounders(self, name: str) -> tuple[FakeQuantizer, ...]:
        fake_quantizers: tuple[FakeQuantizer, ...] = ()
        rule, running = self._activations.get(name), self._ranges.get(name)
        if rule and self._step >= rule.start:
            fake_quantizers = (running.round if running else Rounding(rule.bits, rule.symmetric),)
        if self._simulates_int8 and name in self._int8_inputs:
            fake_quantizers, span = in_int8(fake_quantizers, self._int8_inputs[name])
            fake_quantizers = (*fake_quantizers, span)
        return (
            (running.observe, *fake_quantizers) if running else fake_quantizers
        )  # a range is ready when its rule starts

    def _final_rounding(self, name: str) -> Rounding | None:
        rule = self._activations[name]
        return self._ranges[name].frozen() if rule.static else Rounding(rule.bits, rule.symmetric)

    def _compact(self, name: str, weight: Tensor, cut: tuple[int, Tensor] | None) -> Compact | None:
        """Slicing comes last, so each weight stays in the group that it was trained in."""
        mask = None
        if (sparse := self._sparse.get(name)) and sparse.acts_at(self._final_step):
            mask = _sliced(sparse.mask(self._final_step).bool(), cut)
        if quantizer := self._quantizers.get(name):
            codes, groups, grid = quantizer.coded(weight)
            return Compact.quantized(_sliced(codes, cut), _sliced(groups, cut), grid, mask)
        return None if mask is None else Compact.sparse(_sliced(weight, cut), mask)


def _sliced(tensor: Tensor, cut: tuple[int, Tensor] | None) -> Tensor:
    return tensor if cut is None else tensor.index_select(*cut)
