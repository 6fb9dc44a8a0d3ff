"""One vector for each row."""

import numpy as np
import torch
from torch import Tensor, nn

from bertsmith.data.tokens import Tokens
from bertsmith.model.encoder import Encoder
from bertsmith.model.folder import Model
from bertsmith.model.packed import Packed
from bertsmith.options import Pooling


class Pooled(nn.Module):
    def __init__(self, model: Model, pooling: Pooling) -> None:
        super().__init__()
        self.pooling, self.dimensions = pooling, model.config.spec.hidden_size
        with torch.device("meta"):
            self.encoder = Encoder(model.config.spec)
        self.load_state_dict(model.weights, strict=False, assign=True)
        self.eval()

    @torch.no_grad()
    def logits(self, tokens: Tokens) -> np.ndarray:
        """[rows, dimensions], under the name by which `run` asks any network."""
        hidden: Tensor = self.encoder(Packed.of(tokens, self.encoder.embeddings.norm.weight.device))
        rows = hidden.split(tokens.lengths.tolist())
        return torch.stack([row.mean(0) if self.pooling == "mean" else row[0] for row in rows]).cpu().numpy()
