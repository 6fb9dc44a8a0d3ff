"""Signs packed 8 to a byte, the majority vote on them, and a step along it.

Packed signs are two rows of int64 words. Bit i of word j stands for element 64 * j + i: in the first row it says that
the element is negative, in the second that it is not zero.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from bertsmith.kernels.codecs.bits import INFINITY, MAGNITUDE, WORD, bits_above
from bertsmith.kernels.compiled import cached

BLOCK = 256  # elements that are written, and packed while they are in the first-level cache
STREAMS = 4  # one core reads memory faster from a few places at once than from one
# Without a gradient, a momentum ends at AdamW's epsilon. Or its sign would move a rare word for hundreds of steps.
SMALLEST = 1e-8


def words_for(size: int) -> int:
    """Count the 64-bit words that hold `size` bits."""
    return -(-size // WORD)


def pack_signs(values: Tensor) -> Tensor:
    signs = values.new_empty(2, words_for(len(values)), dtype=torch.int64)
    _check(signs, values)
    if not values.is_cpu:
        return _pack_with_torch(values)
    _pack(values.numpy(), *signs.numpy())
    return signs


def unpack(words: Tensor, size: int) -> Tensor:
    """Return the first `size` bits of each row, as booleans."""
    return (words.view(torch.uint8)[..., None] & _bits_of_a_byte(words.device)).flatten(-2)[..., :size].bool()


def blend_and_pack(gradient: Tensor, momentum: Tensor, out: Tensor, signs: Tensor, gain: float, keep: float) -> Tensor:
    """Write gradient * gain + momentum * keep to `out`, and its signs to `signs`. Return whether it is all finite."""
    _check(signs, gradient, momentum, out)
    if not out.is_cpu:
        return _blend_with_torch(gradient, momentum, out, signs, gain, keep)
    arrays = gradient.numpy(), momentum.numpy(), out.numpy(), *signs.numpy()
    return torch.tensor(_blend(*arrays, np.float32(gain), np.float32(keep)))


def vote(ballots: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Return the packed signs of the sum of the ballots, and a mask of the elements that some ballot has a sign for.

    Nothing is unpacked: `digits[d]` holds binary digit d of all the sums, in two's complement, so that an operation on
    a word counts for 64 elements. That makes plain torch fast enough on any device.
    """
    negative, voted = ballots[0]
    digits = [voted.clone(), negative.clone()]
    for count, (negative, nonzero) in enumerate(ballots[1:], 2):
        if count.bit_length() == len(digits):
            digits.append(digits[-1].clone())
        voted, carry = voted | nonzero, nonzero.clone()
        for digit in digits[:-1]:
            passed_on = (digit ^ negative).bitwise_and_(carry)  # adding carries past a 1, subtracting past a 0
            digit ^= carry
            carry = passed_on
        digits[-1] ^= carry
    for digit in digits[1:]:
        digits[0] |= digit
    return torch.stack([digits[-1], digits[0]]), voted


def descend(weight: Tensor, signs: Tensor, where: Tensor, lr: float, keep: float) -> None:
    """Set weight = weight * keep - lr * sign for the elements in `where`, which has all whose sign is not zero."""
    _check(signs, weight)
    if where.shape != signs.shape[1:]:
        raise ValueError(f"A mask of {where.shape} does not fit signs of {signs.shape}.")
    if not weight.is_cpu:
        _descend_with_torch(weight, signs, where, lr, keep)
        return
    halves = (row.numpy().view(np.uint32) for row in (*signs, where))
    _descend(weight.numpy(), *halves, np.float32(lr), np.float32(keep))
    torch.autograd.graph.increment_version(weight)


def _check(signs: Tensor, *floats: Tensor) -> None:
    """Check shapes and dtypes, since the kernels check no bounds."""
    size = floats[0].numel()
    if signs.shape != (2, words_for(size)) or any((x.shape, x.dtype) != ((size,), torch.float32) for x in floats):
        actual = ", ".join(f"{x.dtype} {list(x.shape)}" for x in (*floats, signs))
        raise ValueError(f"Expected flat float32 tensors of one size, and their packed signs; got {actual}.")


def _bits_of_a_byte(device: torch.device) -> Tensor:
    return 1 << torch.arange(8, dtype=torch.uint8, device=device)


def _pack_with_torch(values: Tensor) -> Tensor:
    flags = torch.nn.functional.pad(torch.stack([values < 0, values != 0]), (0, -len(values) % WORD))
    return (flags.view(2, -1, 8) * _bits_of_a_byte(values.device)).sum(2, dtype=torch.uint8).view(torch.int64)


def _blend_with_torch(
    gradient: Tensor, momentum: Tensor, out: Tensor, signs: Tensor, gain: float, keep: float
) -> Tensor:
    torch.add(gradient * gain, momentum * keep, out=out)
    signs.copy_(_pack_with_torch(out.masked_fill_((out.abs() < SMALLEST) & (gradient == 0), 0)))
    return out.isfinite().all()


def _descend_with_torch(weight: Tensor, signs: Tensor, where: Tensor, lr: float, keep: float) -> None:
    negative, nonzero = unpack(signs, len(weight))
    weight.mul_(torch.where(unpack(where, len(weight)), keep, 1.0)).sub_(torch.where(negative, -lr, lr) * nonzero)


@cached
def _pack(values: np.ndarray, negative: np.ndarray, nonzero: np.ndarray) -> None:
    words = (len(values) + WORD - 1) // WORD
    stride = (words + STREAMS - 1) // STREAMS
    for first in range(stride):
        for stream in range(STREAMS):
            word = first + stream * stride
            if word < words:
                negative[word] = bits_above(values, word * WORD, 0xFFFFFFFF, 0x80000000)  # the bits of -0.0
                nonzero[word] = bits_above(values, word * WORD, MAGNITUDE, 0)


@cached
def _blend(
    gradient: np.ndarray,
    momentum: np.ndarray,
    out: np.ndarray,
    negative: np.ndarray,
    nonzero: np.ndarray,
    gain: np.float32,
    keep: np.float32,
) -> bool:
    finite = True
    for start in range(0, len(out), BLOCK):
        block, gradients, momenta = out[start : start + BLOCK], gradient[start:], momentum[start:]
        for i in range(len(block)):
            value = gradients[i] * gain + momenta[i] * keep
            block[i] = np.float32(0) if (abs(value) < np.float32(SMALLEST)) & (gradients[i] == 0) else value
        _pack(block, negative[start // WORD :], nonzero[start // WORD :])
        for i in range(0, len(block), WORD):
            finite &= not bits_above(block, i, MAGNITUDE, INFINITY - 1)
    return finite


@cached
def _descend(
    weight: np.ndarray, negative: np.ndarray, nonzero: np.ndarray, where: np.ndarray, lr: np.float32, keep: np.float32
) -> None:
    """Update the weights 32 at a time, so that their bits are tested in lanes as wide as the floats'."""
    bits = np.uint32(1) << np.arange(32).astype(np.uint32)
    for half in range((len(weight) + 31) // 32):
        minus, moves, chosen = negative[half], nonzero[half], where[half]
        if chosen:
            block = weight[32 * half : 32 * half + 32]
            for i in range(len(block)):
                step = (-lr if np.uint32(minus & bits[i]) else lr) if np.uint32(moves & bits[i]) else np.float32(0)
                block[i] = block[i] * (keep if np.uint32(chosen & bits[i]) else np.float32(1)) - step
