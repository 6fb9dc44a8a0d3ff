"""Data-parallel processes: their launch, the DDP hook and its exchanges, and the cost model."""
