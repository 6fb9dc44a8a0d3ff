"""AdamW with layer-wise rates, in which clipping and loss scaling cost no pass of their own over the gradients."""

import re
from collections import defaultdict

import torch
from torch import Tensor, nn

from bertsmith.distributed.messages import State
from bertsmith.distributed.sign_vote import SignVote
from bertsmith.errors import InputError
from bertsmith.options import TrainingOptions
from bertsmith.training.state import DIVERGENCE_ADVICE

STEPS_BEFORE_SCALE_GROWS = 2000
# The bias correction is 1 - beta ** step. From this step on it is exactly 1, which turns it off in the fused kernel.
STEP_WITHOUT_CORRECTION = 1e6


class Optimizer:
    def __init__(self, network: nn.Module, layers: int, options: TrainingOptions, *, scale_loss: bool) -> None:
        self._parameters = trainable(network)
        groups = defaultdict(list)
        self._shares = {name: options.layer_decay ** depth_below_head(name, layers) for name in self._parameters}
        # Biases and norms are vectors.
        self._decays = {name: options.weight_decay * (each.ndim > 1) for name, each in self._parameters.items()}
        for name, parameter in self._parameters.items():
            groups[self._shares[name], self._decays[name]].append(parameter)
        self._adamw = torch.optim.AdamW(
            [{"params": group, "share": share, "weight_decay": decay} for (share, decay), group in groups.items()],
            fused=True,
        )
        self._first_step = STEP_WITHOUT_CORRECTION if options.no_bias_correction else 0.0
        self._clip, self._scales_loss = options.clip, scale_loss
        # Tensors, so that a GPU step never waits for the host.
        self._scale = torch.full((), 2.0**16 if scale_loss else 1.0, device=next(network.parameters()).device)
        self._finite_steps = torch.zeros_like(self._scale)

    @property
    def scale(self) -> Tensor:
        """What the loss is multiplied by."""
        return self._scale

    def idle_decay(self, name: str) -> float:
        """The share of itself, per unit of rate, that a weight whose gradient is zero loses in a step."""
        return self._shares.get(name, 0) * self._decays.get(name, 0)

    def backward(self, loss: Tensor) -> None:
        (loss * self._scale).backward()

    def step(self, rate: float) -> None:
        for group in self._adamw.param_groups:
            group["lr"] = rate * group["share"]
        gradients = []
        for parameter in self._parameters.values():
            if parameter.grad is not None:
                gradients.append(parameter.grad)
                self._moments(parameter)
        norm = nn.utils.get_total_norm(gradients, foreach=True) / self._scale
        excess = ((norm + 1e-6) / self._clip).clamp(min=1) if self._clip else 1
        # The fused kernel divides gradients by `grad_scale` as it reads them, and skips the step on `found_inf`.
        # torch's GradScaler talks to it through the same two attributes.
        vars(self._adamw)["grad_scale"] = self._scale * excess
        if self._scales_loss:
            vars(self._adamw)["found_inf"] = (~norm.isfinite()).float()
            self._adapt_scale(norm.isfinite())
        self._adamw.step()
        self._adamw.zero_grad()

    def state_dict(self) -> State:
        state = {
            f"{name}:{key}": tensor
            for name, parameter in self._parameters.items()
            for key, tensor in self._adamw.state.get(parameter, {}).items()
        }
        return state | ({"scale": self._scale, "finite_steps": self._finite_steps} if self._scales_loss else {})

    def load_state_dict(self, state: State) -> None:
        for name, parameter in self._parameters.items():
            if f"{name}:step" in state:
                for key, tensor in self._moments(parameter).items():
                    tensor.copy_(state[f"{name}:{key}"])
        if self._scales_loss and "scale" in state:  # on another device, --precision auto may have been another
            self._scale.copy_(state["scale"])
            self._finite_steps.copy_(state["finite_steps"].floor())  # it may be a mean over processes

    def _moments(self, parameter: Tensor) -> dict[str, Tensor]:
        """Made on first use as AdamW would make them, but for the step that they count from."""
        moments = self._adamw.state[parameter]
        if not moments:
            moments["step"] = torch.full((), self._first_step, dtype=torch.float32, device=parameter.device)
            moments["exp_avg"], moments["exp_avg_sq"] = torch.zeros_like(parameter), torch.zeros_like(parameter)
        return moments

    def _adapt_scale(self, finite: Tensor) -> None:
        self._finite_steps = (self._finite_steps + 1) * finite
        grows = self._finite_steps % STEPS_BEFORE_SCALE_GROWS == 0
        self._scale = self._scale * torch.where(finite, torch.where(grows, 2.0, 1.0), 0.5)


class SignOptimizer(Optimizer):
    """The processes' vote moves the weights, and AdamW's moments stay empty. Signs need no clipping."""

    def idle_decay(self, name: str) -> float:
        return 0  # all abstain

    def step_by(self, vote: SignVote, rate: float) -> None:
        rates = {name: rate * share for name, share in self._shares.items()}
        finite = vote.step(rates, self._decays, 1 / float(self._scale))
        self._adamw.zero_grad()
        if self._scales_loss:
            self._adapt_scale(torch.tensor(finite, device=self._scale.device))
        elif not finite:
            raise InputError(f"The gradients are not finite. {DIVERGENCE_ADVICE}")


def trainable(network: nn.Module) -> dict[str, nn.Parameter]:
    return {name: weight for name, weight in network.named_parameters() if weight.requires_grad and weight.numel()}


def depth_below_head(name: str, layers: int) -> int:
    """0 for the head, 1 for the top layer, layers + 1 for the embeddings."""
    if found := re.match(r"encoder\.layers\.(\d+)\.", name):
        return layers - int(found[1])
    return layers + 1 if name.startswith("encoder.embeddings.") else 0
