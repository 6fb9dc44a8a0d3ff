"""Applies a recipe's quantization and pruning rules to a network, during training and then permanently."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from bertsmith.choices import Processor
from bertsmith.compression.qat.masks import SparsePruner, UnitPruner
from bertsmith.compression.qat.quantizers import RunningRange, WeightQuantizer, update_ranges
from bertsmith.compression.qat.schedules import last_rule_step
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
from bertsmith.onnx_export.int8 import fake_quantize_rows, int8_quantizers, largest_integers, token_ranges


class QatController(nn.Module):
    """Runs quantization-aware training and gradual pruning on one network.

    The network keeps its float weights, and `weights` returns what replaces them in a forward pass. A matrix is
    quantized whole, as in DeepSpeed, then masked, then rounded as the int8 graph would round it. From construction
    until `clean`, the network's linear layers have no fake quantizers but those of these rules.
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
        self._network_ref = (network,)  # in a tuple, where nn.Module does not look for weights
        self._linears = linears(network)
        self._final_step, self._int8_from = last_rule_step(recipe), int8_from
        self._int8_inputs, self._int8_weights = token_ranges(network), largest_integers(network, processor)

        targets = Targets(recipe, network.spec, network.outputs, family)
        self._quantizers = {
            f"{module.name}.weight": WeightQuantizer(rule, by_row=not module.is_linear)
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
        return self._network_ref[0]

    @property
    def _simulates_int8(self) -> bool:
        return self._int8_from is not None and self._step >= self._int8_from

    def at(self, step: int) -> None:
        """Set the training step, and install the fake quantizers of activations that act at it."""
        self._step = step
        for name, linear in self._linears.items():
            if linear.fake_quantizers != (fake_quantizers := self._fake_quantizers(name)):
                linear.fake_quantizers = fake_quantizers

    def skip_to_end(self) -> None:
        """Put every rule in its final form, and stop simulating int8, which is left to the graph."""
        self._int8_from = None
        self.at(self._final_step)

    def weights(self) -> dict[str, Tensor]:
        """Return the quantized or masked weights by name, and no others. Call it outside `functional_call`."""
        step, changed = self._step, dict[str, Tensor]()

        def current(name: str) -> Tensor:
            return changed[name] if name in changed else self._network.get_parameter(name)

        for name, quantizer in self._quantizers.items():
            if step >= quantizer.rule.start:
                changed[name] = quantizer(current(name), step, training=self.training)
        for name, sparse in self._sparse.items():
            if sparse.is_active(step):
                changed[name] = current(name) * sparse.mask(step)
        for units in self._units:
            if units.is_active(step):
                changed |= {name: current(name) * mask for name, mask in units.masks(step).items()}
        if self._simulates_int8:
            for name, largest in self._int8_weights.items():
                if not (name in self._quantizers and self._quantizers[name].is_coarse(step)):
                    changed[name] = fake_quantize_rows(current(name), largest)
        return changed

    def before_update(self, world: World) -> None:
        """Update the pruning scores and activation ranges. Every process calls it after a step's backward passes."""
        for pruner in (*self._sparse.values(), *self._units):
            pruner.before_update(self._network.get_parameter(pruner.scored_weight), self._step, world)
        update_ranges(list(self._ranges.values()), world)

    @torch.no_grad()
    def calibrate(self, batches: Sequence[Packed]) -> None:
        """Set each static range to the extremes in `batches`, under the final form of the other rules."""
        if not self._ranges:
            return
        step, training, network_training = self._step, self.training, self._network.training
        self._network.eval()
        self.eval().at(max(step, self._final_step))
        for running in self._ranges.values():
            running.train().pop_observed()
            running.reach.zero_()
        weights = self.weights()
        for batch in batches:
            torch.func.functional_call(self._network, weights, batch)
        update_ranges(list(self._ranges.values()), ALONE)
        self._network.train(network_training)
        self.train(training).at(step)

    @torch.no_grad()
    def clean(self, model: Model) -> Model:
        """Return `model` with the network's weights, permanently quantized, masked and sliced."""
        slices = {name: kept for units in self._units for name, kept in units.slices(self._final_step).items()}
        weights, compact = {}, {}
        for name, weight in self._network.state_dict().items():
            if packed := self._compact(name, weight, slices.get(name)):
                compact[name] = packed
            weights[name] = packed.expand() if packed else _slice(weight, slices.get(name)).cpu()
        for units in self._units:
            sublayer = self._network.get_submodule(units.name)
            assert isinstance(sublayer, Sublayer)
            for name, buffer in sublayer.sliced_buffers(units.kept(self._final_step)).items():
                weights[f"{units.name}.{name}"] = buffer.cpu()
        for linear in self._linears.values():
            linear.fake_quantizers = ()

        spec = model.config.spec
        columns = [weights[name].shape[1] for name in weights if name.endswith(".output.weight")]
        spec = replace(
            spec, heads=tuple(n // spec.head_size for n in columns[0::2]), intermediate_sizes=tuple(columns[1::2])
        )
        rounding = {name: each for name in self._activations if (each := self._final_rounding(name))}
        config = replace(model.config, spec=spec, rounding=rounding)
        return replace(model, config=config, weights=weights, compact=compact)

    def _fake_quantizers(self, name: str) -> tuple[FakeQuantizer, ...]:
        fake_quantizers: tuple[FakeQuantizer, ...] = ()
        rule, running = self._activations.get(name), self._ranges.get(name)
        if rule and self._step >= rule.start:
            fake_quantizers = (running.fake_quantize if running else Rounding(rule.bits, rule.symmetric),)
        if self._simulates_int8 and name in self._int8_inputs:
            fake_quantizers, span = int8_quantizers(fake_quantizers, self._int8_inputs[name])
            fake_quantizers = (*fake_quantizers, span)
        # A range is observed from step 0, so that it is ready when its rule starts.
        return (running.observe, *fake_quantizers) if running else fake_quantizers

    def _final_rounding(self, name: str) -> Rounding | None:
        rule = self._activations[name]
        return self._ranges[name].freeze() if rule.static else Rounding(rule.bits, rule.symmetric)

    def _compact(self, name: str, weight: Tensor, kept: tuple[int, Tensor] | None) -> Compact | None:
        """Pack a quantized or sparse weight. Slicing comes last, so each value stays in the group it was trained in."""
        mask = None
        if (sparse := self._sparse.get(name)) and sparse.is_active(self._final_step):
            mask = _slice(sparse.mask(self._final_step).bool(), kept)
        if quantizer := self._quantizers.get(name):
            codes, groups, grid = quantizer.encode(weight)
            return Compact.quantized(_slice(codes, kept), _slice(groups, kept), grid, mask)
        return None if mask is None else Compact.sparse(_slice(weight, kept), mask)


def _slice(tensor: Tensor, kept: tuple[int, Tensor] | None) -> Tensor:
    return tensor if kept is None else tensor.index_select(*kept)
