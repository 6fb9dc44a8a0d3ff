"""L-BFGS for a convex function, as in Nocedal and Wright's Numerical Optimization, algorithms 3.1 and 7.4.

torch's imports torch's compiler, and scipy's sets a second pool of threads spinning. Both cost more than the fit.
"""

from collections import deque
from collections.abc import Callable

from torch import Tensor

HISTORY = 10
HALVINGS = 20
ENOUGH = 1e-4  # of the fall that the slope promises
TOLERANCE = 1e-6  # a fall by a smaller share of the value is the rounding of fp32


def minimize(value_and_gradient: Callable[[Tensor], tuple[float, Tensor]], x: Tensor, iterations: int) -> Tensor:
    """From the vector `x`."""
    value, gradient = value_and_gradient(x)
    history: deque[tuple[Tensor, Tensor]] = deque(maxlen=HISTORY)  # of changes in x and in the gradient
    for _ in range(iterations):
        step = -_curved(gradient, history)
        for _ in range(HALVINGS):
            new_value, new_gradient = value_and_gradient(x + step)
            if new_value <= value + ENOUGH * float(gradient @ step):
                break
            step /= 2
        else:
            return x
        if value - new_value <= TOLERANCE * abs(value):
            return x + step
        if step @ (change := new_gradient - gradient) > 0:
            history.append((step, change))
        x, value, gradient = x + step, new_value, new_gradient
    return x


def _curved(gradient: Tensor, history: deque[tuple[Tensor, Tensor]]) -> Tensor:
    """The inverse of the Hessian that the history suggests, times the gradient."""
    if not history:
        return gradient / gradient.norm().clamp(min=1)
    shares = []
    for step, change in reversed(history):
        shares.append(step @ gradient / (step @ change))
        gradient = gradient - shares[-1] * change
    step, change = history[-1]
    result = gradient * (step @ change / (change @ change))
    for (step, change), share in zip(history, reversed(shares), strict=True):
        result += (share - change @ result / (step @ change)) * step
    return result
