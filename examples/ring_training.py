"""Trains on sequences that are split over several processes.

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/ring_training.py

Each sequence starts with a key token, followed by noise, and the model must name the key at every
position. Only rank 0 holds the key, so the other ranks can learn it through the ring alone.
"""

import torch
import torch.distributed as dist
from torch import nn

from multihead.distributed import ring_attention

BATCH, TOKENS, KEYS, WIDTH, HEADS, STEPS = 16, 128, 8, 32, 2, 60


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(2 * KEYS, WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.classify = nn.Linear(WIDTH, KEYS)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(self.embed(tokens)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        heads = ring_attention(q, k, v, causal=True)  # the one step that involves other tokens
        return self.classify(heads.transpose(1, 2).flatten(2))


def main() -> None:
    torch.manual_seed(0)  # the same weights and sequences on every rank
    model = Model()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    # After the optimizer, whose imports would keep the group's threads alive to abort the exit.
    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()

    for step in range(STEPS + 1):
        keys = torch.randint(KEYS, (BATCH, 1))
        noise = torch.randint(KEYS, 2 * KEYS, (BATCH, TOKENS - 1))
        tokens = torch.cat([keys, noise], dim=1).tensor_split(ranks, dim=1)[rank]

        logits = model(tokens)
        loss = nn.functional.cross_entropy(logits.mT, keys.expand_as(tokens), reduction="sum")
        loss = loss / (BATCH * TOKENS)  # this rank's share of the mean over all tokens
        optimizer.zero_grad()
        loss.backward()
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad)
        optimizer.step()

        if step % 20 == 0:
            dist.all_reduce(total := loss.detach())
            if rank == 0:
                print(f"step {step:2}: loss {total:.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
