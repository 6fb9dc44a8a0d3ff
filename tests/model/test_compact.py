import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from bertsmith.model.io.compact import Compact, pack
from bertsmith.model.rounding import Grid


def test_the_layout_of_the_bits():
    assert pack(torch.tensor([1, 2, 3, 0, 0, 0, 0, 0, 2]), 2).tolist() == [[0b101, 0], [0b110, 1]]


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.integers(1, 8), st.integers(1, 7), st.integers(1, 19), st.sampled_from([None, 0.0, 0.5]), st.integers(0, 99))
def test_packing_loses_nothing(bits, rows, columns, kept, seed):
    torch.manual_seed(seed)
    codes = torch.randint(2**bits, (rows, columns), dtype=torch.uint8)
    groups = torch.randint(5, (rows * columns,)).sort().values.view(rows, columns)
    grid = Grid(bits, torch.rand(5, 1), -torch.randint(2**bits, (5, 1)).float())
    mask = None if kept is None else torch.rand(rows, columns) < kept
    matrix = (codes + grid.lowest[groups, 0]) * grid.scale[groups, 0] * (1 if mask is None else mask)

    compact = Compact.quantized(codes, groups, grid, mask)
    assert compact.fits(matrix)
    assert compact.parts["codes"].shape == (bits, -(-compact.stored // 8))
    assert mask is None or Compact.sparse(matrix, mask).fits(matrix)


@pytest.mark.parametrize(
    "changes",
    [
        {"codes": None},
        {"codes": torch.zeros(2, 5, dtype=torch.uint8)},
        {"codes": torch.zeros(9, 1, dtype=torch.uint8)},
        {"codes": torch.zeros(2, 1)},
        {"mask": torch.zeros(2, dtype=torch.uint8)},
        {"scales": torch.ones(3)},
        {"lowest": torch.ones(3)},
        {"counts": torch.tensor([9, -1], dtype=torch.int32)},
        {"counts": torch.tensor([2**30, 1], dtype=torch.int32)},
        {"values": torch.ones(8)},
    ],
)
def test_parts_that_do_not_belong_together_are_refused(changes):
    parts = {"codes": pack(torch.ones(8), 2), "scales": torch.ones(2), "lowest": torch.zeros(1)}
    assert Compact(torch.Size([2, 4]), parts).fits(torch.ones(2, 4))
    with pytest.raises(ValueError, match=r"its? |a part"):
        Compact(torch.Size([2, 4]), {k: v for k, v in (parts | changes).items() if v is not None}).expand()
