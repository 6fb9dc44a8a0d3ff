"""L-BFGS for a convex function, as in Nocedal and Wright's Numerical Optimization, algorithms 3.1 and 7.4.

torch's L-BFGS imports torch's compiler, and scipy's starts a second thread pool. Either costs more than the fit.
"""

from collections import deque
from collections.abc import Callable

from torch import Tensor

HISTORY = 10
MAX_BACKTRACKS = 20
ARMIJO = 1e-4  # the share of the predicted decrease that a step must achieve
TOLERANCE = 1e-6  # a smaller relative decrease is fp32 rounding error


def minimize(value_and_gradient: Callable[[Tensor], tuple[float, Tensor]], x: Tensor, iterations: int) -> Tensor:
    """Minimize a function from the vector `x`, with a backtracking line search."""
    value, gradient = value_and_gradient(x)
    history: deque[tuple[Tensor, Tensor]] = deque(maxlen=HISTORY)  # of changes in x and in the gradient
    for _ in range(iterations):
        step = -_precondition(gradient, history)
        for _ in range(MAX_BACKTRACKS):
            new_value, new_gradient = value_and_gradient(x + step)
            if new_value <= value + ARMIJO * float(gradient @ step):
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


def _precondition(gradient: Tensor, history: deque[tuple[Tensor, Tensor]]) -> Tensor:
    """Multiply the gradient by the inverse Hessian that the history approximates (the two-loop recursion)."""
    if not history:
        return gradient / gradient.norm().clamp(min=1)
    alphas = []
    for step, change in reversed(history):
        alphas.append(step @ gradient / (step @ change))
        gradient = gradient - alphas[-1] * change
    step, change = history[-1]
    result = gradient * (step @ change / (change @ change))
    for (step, change), alpha in zip(history, reversed(alphas), strict=True):
        result += (alpha - change @ result / (step @ change)) * step
    return result
