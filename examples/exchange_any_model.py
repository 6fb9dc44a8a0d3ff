"""Trains a small convolutional network, which knows nothing of bertsmith, with compressed gradients.

torchrun --standalone --nproc-per-node 2 examples/exchange_any_model.py [EXCHANGE]
"""

import sys

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import bertsmith


def pictures(count: int) -> tuple[Tensor, Tensor]:
    """Noise with one brighter row, whose number is the class."""
    images, rows = torch.randn(count, 1, 8, 8), torch.randint(8, (count,))
    images[torch.arange(count), 0, rows] += 2
    return images, rows


def main(name: str = "powersgd:2") -> None:
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())  # each process draws its own data; DDP gives all the weights of process 0
    network = nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.Flatten(), nn.Linear(1024, 64), nn.ReLU(), nn.Linear(64, 8)
    )
    model = DistributedDataParallel(network)
    exchange = bertsmith.GradientExchange(model, name)

    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    for _ in range(60):
        images, labels = pictures(32)
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
        optimizer.zero_grad()

    if dist.get_rank() == 0:
        images, labels = pictures(1000)
        accuracy = (network(images).argmax(1) == labels).float().mean()
        sent, dense = exchange.last_step.bytes_sent, sum(weight.nbytes for weight in network.parameters())
        print(f"{exchange.name}: accuracy {accuracy:.3f}, {sent} bytes sent a step for {dense} bytes of gradients")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
