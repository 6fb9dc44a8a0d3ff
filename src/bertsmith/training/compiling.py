"""--compile: on a GPU, `torch.compile` fuses what lies between a layer's matrix products."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from bertsmith.kernels import varlen
from bertsmith.model.encoder import Attention, Encoder

log = logging.getLogger(__name__)

MOST_VARIANTS = 64  # of one function; torch's own 8 are too few for a model whose layers are pruned differently


class CompiledLayers:
    """Layers of one shape share their code, so a deep model compiles as fast as a shallow one."""

    def __init__(self, encoder: Encoder) -> None:
        # Pretraining calls whole layers, and the other jobs call sublayers.
        modules = [*encoder.layers, *(sublayer for sublayer, _ in encoder.sublayers())]
        self._forwards = {module: torch.compile(module.forward, dynamic=True) for module in modules}

    @staticmethod
    def if_possible(encoder: Encoder, device: torch.device, dtype: torch.dtype) -> "CompiledLayers | None":
        """Padded attention has other groups in every batch, and each would be compiled anew."""
        attention = next(each for each in encoder.modules() if isinstance(each, Attention))
        if varlen.supports(device, dtype, attention.unit_size):
            return CompiledLayers(encoder)
        log.warning("--compile is ignored: it needs FlashAttention, and so an Ampere or newer GPU and 16 bits.")
        return None

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Outside it the layers are plain, so evaluation, which is in fp32, compiles nothing."""
        for module, forward in self._forwards.items():
            vars(module)["forward"] = forward
        try:
            # DDP gets its gradients between the layers as it is, and need not cut them up.
            with torch._dynamo.config.patch(recompile_limit=MOST_VARIANTS, optimize_ddp=False):
                yield
        finally:
            for module in self._forwards:
                del vars(module)["forward"]
