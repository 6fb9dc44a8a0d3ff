"""Choosing k elements of a flat fp32 tensor: the largest, nearly the largest, or at random.

On a CPU a sample gives a floor that a little more than k magnitudes exceed, one pass adds the residual and notes
those, and the choice is made among them. Magnitudes are compared as *keys*, a float's bits without the sign.
"""

from functools import partial

import numpy as np
import torch
from numba.cpython.unsafe.numbers import trailing_zeros
from torch import Tensor

from bertsmith.kernels.codecs.bits import INFINITY, MAGNITUDE, WORD, bits_above
from bertsmith.kernels.compiled import cached

BISECTIONS = 24
BLOCK = 1024  # elements that are written, and compared while they are in the first-level cache
# SplitMix64's constants, as signed integers.
GOLDEN, FIRST_FACTOR, SECOND_FACTOR = -0x61C8864680B583EB, -0x40A7B892E31B1A47, -0x6B2FB644ECCEEE15


def take_largest(gradient: Tensor, residual: Tensor, out: Tensor, k: int, scale: float = 1.0) -> tuple[Tensor, Tensor]:
    """Return the int32 indices and the values of the k largest magnitudes of x = gradient * scale + residual.

    `out` gets x without them, which is the next residual. If x is not all finite, neither are the values.
    """
    return _take(gradient, residual, out, k, scale, bisect=False)


def take_by_bisection(
    gradient: Tensor, residual: Tensor, out: Tensor, k: int, scale: float = 1.0
) -> tuple[Tensor, Tensor]:
    """Approximate `take_largest` by MSTop-k.

    It takes all above the tightest threshold that admits at most k, and fills up from the band below it.

    The bisection runs between the mean and the largest magnitude, or below the mean if even that admits too few.
    """
    return _take(gradient, residual, out, k, scale, bisect=True)


def random_indices(size: int, k: int, key: int, device: torch.device | str) -> Tensor:
    """Draw k distinct int64 indices, in ascending order. All CPUs draw the same, and so do all GPUs."""
    if not 0 <= k <= size < 1 << 31:
        raise ValueError(f"Cannot draw {k} of {size} indices.")
    if torch.device(device).type != "cpu":
        return _draw_with_torch(size, k, key, device)
    return torch.from_numpy(_draw(size, k, np.uint64(key % (1 << 64))))


def _take(gradient: Tensor, residual: Tensor, out: Tensor, k: int, scale: float, bisect: bool) -> tuple[Tensor, Tensor]:
    size = out.numel()
    # The kernels check no bounds.
    if not (gradient.shape == residual.shape == out.shape == (size,) and 0 < k <= size < 1 << 31):
        raise ValueError(f"Cannot take {k} elements of {gradient.shape} + {residual.shape} into {out.shape}.")
    if not gradient.dtype == residual.dtype == out.dtype == torch.float32:
        raise ValueError(f"Expected float32, not {gradient.dtype}, {residual.dtype} and {out.dtype}.")
    if not out.is_cpu:
        return _take_with_torch(gradient, residual, out, k, scale, bisect)
    indices, values = _take_on_cpu(gradient.numpy(), residual.numpy(), out.numpy(), k, np.float32(scale), bisect)
    return torch.from_numpy(indices), torch.from_numpy(values)


def _take_with_torch(
    gradient: Tensor, residual: Tensor, out: Tensor, k: int, scale: float, bisect: bool
) -> tuple[Tensor, Tensor]:
    magnitudes = torch.add(residual, gradient, alpha=scale, out=out).abs()
    indices = _bisect_with_torch(magnitudes, k) if bisect else magnitudes.topk(k, sorted=False).indices
    values = out[indices]
    out.index_fill_(0, indices, 0)
    return indices.int(), values


def _bisect_with_torch(magnitudes: Tensor, k: int) -> Tensor:
    """Select by MSTop-k. No shape or branch depends on a value, so the host never waits for the device."""
    magnitudes.nan_to_num_(nan=torch.finfo(torch.float32).max)
    low, high = magnitudes.new_zeros(()), magnitudes.max()
    middle = magnitudes.mean().minimum(high)
    for _ in range(BISECTIONS):
        too_many = (magnitudes > middle).count_nonzero() > k
        low, high = middle.where(too_many, low), high.where(too_many, middle)
        middle = low + (high - low) / 2
    above = magnitudes > high
    band = (magnitudes >= low) & ~above
    return torch.nonzero_static(above | band & (band.cumsum(0) <= k - above.count_nonzero()), size=k)[:, 0]


def _draw_with_torch(size: int, k: int, key: int, device: torch.device | str) -> Tensor:
    """Take the indices with the largest hashes, which never tie. torch's own draws differ between GPU models."""
    seed = int(_mix(np.uint64(key % (1 << 64)))) >> 1
    bits = torch.arange(size, device=device).mul_(GOLDEN).add_(seed)
    for shift, factor in (30, FIRST_FACTOR), (27, SECOND_FACTOR):
        bits ^= (bits >> shift).bitwise_and_((1 << 64 - shift) - 1)  # the shift brings in copies of the sign
        bits *= factor
    return bits.topk(k, sorted=False).indices.sort().values


@cached
def _take_on_cpu(
    gradient: np.ndarray, residual: np.ndarray, out: np.ndarray, k: int, scale: np.float32, bisect: bool
) -> tuple[np.ndarray, np.ndarray]:
    # One more than k, to tell a threshold that admits k from one that admits more.
    positions, keys, mean = _candidates(gradient, residual, out, min(k + 1, len(out)), scale, bisect)
    if bisect and keys.max() < INFINITY:
        low, high = _bisect(keys, k, mean)
    else:
        low = high = _kth_largest(keys, k)
    from_band = k - _count_above(keys, high)
    chosen = 0
    for i in range(len(keys)):  # without branches, which would be taken at random
        in_band = (keys[i] >= low) & (keys[i] <= high) & (from_band > 0)
        positions[chosen] = positions[i]
        chosen += (keys[i] > high) | in_band
        from_band -= in_band
    indices, values = positions[:k].copy(), np.empty(k, np.float32)
    for i in range(k):
        values[i] = out[indices[i]]
        out[indices[i]] = 0
    return indices, values


@cached
def _candidates(
    gradient: np.ndarray, residual: np.ndarray, out: np.ndarray, k: int, scale: np.float32, with_mean: bool
) -> tuple[np.ndarray, np.ndarray, float]:
    """Fill `out`. Return the indices and keys of at least k elements that no other exceeds, and the mean magnitude."""
    size = len(out)
    sample = np.empty(min(size // 64, 1 << 14), np.int32)
    for i in range(len(sample)):  # at hashed indices, since a stride could fall in step with the rows
        position = _random_below(size, np.uint64(0), i)
        sample[i] = _key(gradient[position] * scale + residual[position])
    expected = len(sample) * k / size
    rank = int(expected + 4 * np.sqrt(expected)) + 4
    floor = _kth_largest(sample, rank)

    positions, keys = np.empty(size, np.int32), np.empty(size, np.int32)  # pages that are never touched cost nothing
    count, total = 0, 0.0
    for start in range(0, size, BLOCK):
        block, gradients, residuals = out[start : start + BLOCK], gradient[start:], residual[start:]
        for i in range(len(block)):
            block[i] = gradients[i] * scale + residuals[i]
        count = _collect_above(block, floor, start, positions, keys, count)
        if with_mean:
            total += _sum_of_magnitudes(block)

    while count < k:
        # Ties with the floor are noted only as needed: there may be millions, of zeros above all.
        for i in range(size):
            if _key(out[i]) == floor:
                positions[count], keys[count] = i, floor
                count += 1
                if count == k:
                    break
        else:  # the sample misled, which four standard deviations make rare
            rank *= 4
            floor = _kth_largest(sample, rank)
            count = _collect_above(out, floor, 0, positions, keys, 0)
    return positions[:count], keys[:count], total / size


@cached
def _collect_above(
    block: np.ndarray, floor: int, start: int, positions: np.ndarray, keys: np.ndarray, count: int
) -> int:
    for first in range(0, len(block), WORD):
        mask = bits_above(block, first, MAGNITUDE, floor)
        while mask:
            i = first + np.int64(trailing_zeros(mask))
            positions[count], keys[count] = start + i, _key(block[i])
            count += 1
            mask &= mask - np.uint64(1)
    return count


@cached
def _bisect(keys: np.ndarray, k: int, mean: float) -> tuple[int, int]:
    """Return the keys that bound the band."""
    low, high, middle = 0.0, float(np.int32(keys.max()).view(np.float32)), mean
    for _ in range(BISECTIONS):
        if _count_above(keys, _key(middle)) > k:
            low = middle
        else:
            high = middle
        middle = (low + high) / 2
    return _key(low), _key(high)


@cached
def _kth_largest(keys: np.ndarray, k: int) -> int:
    """Return the k-th largest key, or 0 if there are fewer.

    It goes bit by bit, in counts that vectorize. Unlike quickselect, that takes as long on any input.
    """
    key = 0
    for bit in range(30, -1, -1):
        if _count_above(keys, (key | 1 << bit) - 1) >= k:
            key |= 1 << bit
    return key


@cached
def _count_above(keys: np.ndarray, key: int) -> int:
    count = np.int32(0)
    for i in range(len(keys)):
        count = np.int32(count + (keys[i] > np.int32(key)))
    return int(count)


@partial(cached, fastmath={"reassoc"})
def _sum_of_magnitudes(block: np.ndarray) -> float:
    total = 0.0
    for i in range(len(block)):
        total += abs(block[i])
    return total


@cached
def _key(value: float) -> int:
    return np.int32(np.float32(value).view(np.int32) & MAGNITUDE)  # type: ignore[return-value]


@cached
def _draw(size: int, k: int, key: np.uint64) -> np.ndarray:
    """Draw k distinct indices by Floyd's algorithm, which needs exactly k draws, with a bitmap as its set."""
    taken, one = np.zeros((size + WORD - 1) // WORD, np.uint64), np.uint64(1)
    seed = _mix(key)  # or some keys would give each other's draws, shifted
    for last in range(size - k, size):
        position = _random_below(last + 1, seed, last)
        if taken[position >> 6] >> np.uint64(position & 63) & one:
            position = last
        taken[position >> 6] |= one << np.uint64(position & 63)
    indices, count = np.empty(k, np.int64), 0
    for word, mask in enumerate(taken):
        while mask:
            indices[count] = WORD * word + np.int64(trailing_zeros(mask))
            count += 1
            mask &= mask - one
    return indices


@cached
def _random_below(bound: int, seed: np.uint64, draw: int) -> int:
    """Draw an integer below `bound`: SplitMix64's output number `draw`, times `bound`, over 2 ** 64."""
    bits, half = _mix(seed + np.uint64(draw + 1) * np.uint64(GOLDEN)), np.uint64(32)
    carry = (bits & np.uint64(0xFFFFFFFF)) * np.uint64(bound) >> half
    return np.int64((bits >> half) * np.uint64(bound) + carry >> half)  # type: ignore[return-value]


@cached
def _mix(bits: np.uint64) -> np.uint64:
    bits = (bits ^ bits >> np.uint64(30)) * np.uint64(FIRST_FACTOR)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(SECOND_FACTOR)
    return bits ^ bits >> np.uint64(31)
