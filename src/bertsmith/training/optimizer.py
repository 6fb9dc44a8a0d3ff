"""AdamW with layer-wise learning rates and their schedules. Clipping and loss scaling are folded into its step."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from types import MappingProxyType

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from bertsmith.choices import Schedule
from bertsmith.distributed.exchanges.sign_vote import SignVote
from bertsmith.distributed.world import State
from bertsmith.errors import InputError
from bertsmith.options import TrainingOptions
from bertsmith.training.checkpoints import DIVERGENCE_ADVICE

# Each maps the progress after warm-up, from 0 to 1, to a multiple of the peak learning rate.
DECAYS: dict[Schedule, Callable[[float], float]] = {
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "constant": lambda done: 1,
    "exponential": lambda done: 0.01**done,
    "wsd": lambda done: min(1, (1 - done) / 0.2),
}


def lr_multiplier(schedule: Schedule, warmup: float, done: int, planned: int) -> float:
    """Return the multiple of the peak learning rate after `done` steps or tokens. Warm-up starts from 0."""
    warmup_length = round(warmup * planned)
    return (
        done / warmup_length
        if done < warmup_length
        else DECAYS[schedule]((done - warmup_length) / (planned - warmup_length))
    )


HEAD = "head."
BETA1 = 0.9
STEPS_BEFORE_SCALE_GROWS = 2000
# The bias correction is 1 - beta ** step. From this step on it is exactly 1, which turns it off in the fused kernel.
STEP_WITHOUT_CORRECTION = 1e6
MOMENTS = "step", "exp_avg", "exp_avg_sq"


class Optimizer:
    """AdamW on torch's function `adamw`. torch's class imports the compiler, which takes longer than a short run."""

    def __init__(
        self,
        network: nn.Module,
        layers: int,
        options: TrainingOptions,
        *,
        scale_loss: bool,
        beta1: float = BETA1,
        lr_factors: Mapping[str, float] = MappingProxyType({}),
    ) -> None:
        """`lr_factors` multiply the rates of the weights whose names start with their keys."""
        self._parameters, self._beta1 = trainable(network), beta1
        self._groups: dict[tuple[float, float], list[str]] = defaultdict(list)
        self._lr_scales = {name: options.layer_decay ** depth_below_head(name, layers) for name in self._parameters}
        for name in self._parameters:
            self._lr_scales[name] *= math.prod(factor for part, factor in lr_factors.items() if name.startswith(part))
        # Norms and biases do not decay. All are vectors but MPNet's relative bias.
        decays = {name: each.ndim > 1 and "bias" not in name for name, each in self._parameters.items()}
        self._decays = {name: options.weight_decay * decays[name] for name in decays}
        for name in self._parameters:
            self._groups[self._lr_scales[name], self._decays[name]].append(name)
        self._state: dict[str, dict[str, Tensor]] = {}
        self._first_step = STEP_WITHOUT_CORRECTION if options.no_bias_correction else 0.0
        self._clip, self._scales_loss = options.clip, scale_loss
        # Tensors, so that a GPU step never waits for the host.
        self._scale = torch.full((), 2.0**16 if scale_loss else 1.0, device=next(network.parameters()).device)
        self._finite_steps = torch.zeros_like(self._scale)

    @property
    def scale(self) -> Tensor:
        """The loss scale."""
        return self._scale

    def idle_decay(self, name: str) -> float:
        """Return the fraction that a weight with a zero gradient loses in a step, per unit of learning rate."""
        return self._lr_scales.get(name, 0) * self._decays.get(name, 0)

    def backward(self, loss: Tensor) -> None:
        (loss * self._scale).backward()

    @torch.no_grad()
    def step(self, lr: float) -> None:
        """Unscale and clip the gradients, update the weights, and drop the gradients."""
        gradients = {name: each.grad for name, each in self._parameters.items() if each.grad is not None}
        norm = nn.utils.get_total_norm(gradients.values(), foreach=True) / self._scale
        excess = ((norm + 1e-6) / self._clip).clamp(min=1) if self._clip else 1
        # The fused kernel divides gradients by `grad_scale` as it reads them, and skips the step on `found_inf`.
        grad_scale, found_inf = self._scale * excess, (~norm.isfinite()).float() if self._scales_loss else None
        for (lr_scale, decay), group in self._groups.items():
            names = [name for name in group if name in gradients]
            steps, means, squares = ([self._moments(name)[key] for name in names] for key in MOMENTS)
            adamw(
                [self._parameters[name] for name in names], [gradients[name] for name in names],
                means, squares, [], steps,
                fused=True, grad_scale=grad_scale, found_inf=found_inf, lr=lr * lr_scale, weight_decay=decay,
                beta1=self._beta1, beta2=0.999, eps=1e-8, amsgrad=False, maximize=False,
            )  # fmt: skip
        if self._scales_loss:
            self._adapt_scale(norm.isfinite())
        self._drop_gradients()

    def state_dict(self) -> State:
        state = {f"{name}:{key}": tensor for name, moments in self._state.items() for key, tensor in moments.items()}
        return state | ({"scale": self._scale, "finite_steps": self._finite_steps} if self._scales_loss else {})

    def load_state_dict(self, state: State) -> None:
        for name in self._parameters:
            if f"{name}:step" in state:
                for key, tensor in self._moments(name).items():
                    tensor.copy_(state[f"{name}:{key}"])
        if self._scales_loss and "scale" in state:  # on another device, --precision auto may have been another
            self._scale.copy_(state["scale"])
            self._finite_steps.copy_(state["finite_steps"].floor())  # it may be a mean over processes

    def _moments(self, name: str) -> dict[str, Tensor]:
        """Return a parameter's step count and moments, which are made on first use."""
        if name not in self._state:
            weight = self._parameters[name]
            step = torch.full((), self._first_step, dtype=torch.float32, device=weight.device)
            self._state[name] = dict(
                zip(MOMENTS, (step, torch.zeros_like(weight), torch.zeros_like(weight)), strict=True)
            )
        return self._state[name]

    def _drop_gradients(self) -> None:
        for parameter in self._parameters.values():
            parameter.grad = None

    def _adapt_scale(self, finite: Tensor) -> None:
        """Halve the loss scale after an overflow, and double it after enough steps without one."""
        self._finite_steps = (self._finite_steps + 1) * finite
        grows = self._finite_steps % STEPS_BEFORE_SCALE_GROWS == 0
        self._scale = self._scale * torch.where(finite, torch.where(grows, 2.0, 1.0), 0.5)


class SignOptimizer(Optimizer):
    """signSGD: the ranks' vote moves the weights, and AdamW's moments stay empty. Signs need no clipping."""

    def idle_decay(self, name: str) -> float:
        return 0  # every rank abstains on such a weight

    def step_by(self, vote: SignVote, lr: float) -> None:
        lrs = {name: lr * lr_scale for name, lr_scale in self._lr_scales.items()}
        finite = vote.step(lrs, self._decays, 1 / float(self._scale))
        self._drop_gradients()
        if self._scales_loss:
            self._adapt_scale(torch.tensor(finite, device=self._scale.device))
        elif not finite:
            raise InputError(f"The gradients are not finite. {DIVERGENCE_ADVICE}")


def trainable(network: nn.Module) -> dict[str, nn.Parameter]:
    """Return the parameters that need gradients and are not empty, by name."""
    return {name: weight for name, weight in network.named_parameters() if weight.requires_grad and weight.numel()}


def depth_below_head(name: str, layers: int) -> int:
    """Return a weight's depth for layer-wise decay: 0 for the head, 1 for the top layer, layers + 1 for embeddings."""
    if match := re.match(r"encoder\.layers\.(\d+)\.", name):
        return layers - int(match[1])
    return layers + 1 if name.startswith("encoder.embeddings.") else 0
