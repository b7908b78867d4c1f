"""Sequence-parallel attention: queries stay where they are, and keys and values go round a ring."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.autograd.function import once_differentiable

from ..torch import attention_backward, attention_forward, merge
from ..torch._routes import autocast
from ._group import Group, Transfer


def ring_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    group: dist.ProcessGroup | None = None,
    causal: bool = False,
    kv_lens: torch.Tensor | Sequence[int] | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    dropout: float = 0.0,
    striped: bool = False,
) -> torch.Tensor:
    """Attention over the tokens of all ranks. Returns the rows of this rank's queries.

    q, k and v are (..., heads, length, dim). Rank 0 holds the first tokens, rank 1 the next, and so
    on, in slices of any length. With `striped`, rank r holds tokens r, r + ranks, r + 2 ranks, ...,
    which spares a causal call from dealing them out that way itself.

    The other options are those of `multihead.torch.attention`, and `kv_lens` counts in the whole
    sequence. Every rank of `group` makes the same call, and later runs its backward.
    """
    q, k, v = autocast(q), autocast(k), autocast(v)
    limits = None if kv_lens is None else torch.as_tensor(kv_lens)
    options: dict[str, Any] = {
        "causal": causal,
        "scale": scale,
        "softcap": softcap,
        "dropout": dropout,
    }
    common: dict[str, Any] = options | {
        "striped": striped,
        "requires_grad": torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v)),
        "kv_lens": None if limits is None else (limits.shape, hash((*limits.flatten().tolist(),))),
    }
    for name, x in zip("qkv", (q, k, v), strict=True):
        shape = ", ".join(map(str, (*x.shape[:-2], "length", *x.shape[-1:])))
        common[name] = f"{x.dtype} ({shape}) on {x.device.type}"

    ranks = Group(group)
    lengths = ranks.agree("ring_attention", common, [x.shape[-2:-1] for x in (q, k, v)])
    given = _positions(lengths, causal, striped)
    # The library checks the rest now, alike on every rank, while nothing is under way.
    attention_forward(q[..., :0, :], k, v, seed=0, **options)
    held = _stripes(sum(map(len, given)), ranks.size) if causal else given
    seed = int(torch.randint(1 << 62, ())) if dropout else 0
    ring = _Ring(
        ranks, given, held, options, limits, seed, common | {"lengths": hash((*map(len, given),))}
    )
    return _RingAttention.apply(q, k, v, ring)


def _stripes(length: int, ranks: int) -> list[range]:
    return [range(rank, length, ranks) for rank in range(ranks)]


def _positions(lengths: list[list[list[int]]], causal: bool, striped: bool) -> list[range]:
    """Where each rank's keys lie in the whole sequence, given its lengths of q, k and v."""
    for rank, (queries, keys, values) in enumerate(lengths):
        if not (queries and keys and values):
            raise ValueError(f"q, k and v need a length axis and a dim axis, on rank {rank} too")
        if keys != values:
            raise ValueError(f"rank {rank} has {keys[0]} keys but {values[0]} values")
        if causal and queries != keys:
            raise ValueError(
                f"`causal` needs a key for each query, but rank {rank} has {queries[0]} queries "
                f"and {keys[0]} keys"
            )
    counts = [keys for _, (keys,), _ in lengths]
    if not striped:
        return [range(*ends) for ends in itertools.pairwise([0, *itertools.accumulate(counts)])]
    stripes = _stripes(sum(counts), len(counts))
    if counts != [len(stripe) for stripe in stripes]:
        raise ValueError(
            f"`striped` tokens have the lengths {[len(stripe) for stripe in stripes]}, not {counts}"
        )
    return stripes


def _with_length(like: torch.Tensor, length: int) -> torch.Tensor:
    return like.new_empty((*like.shape[:-2], length, like.shape[-1]))


@dataclass(frozen=True)
class _Ring:
    """The plan of one call. `given` and `held` list each rank's positions, outside and in the ring.

    Under a causal mask, consecutive slices would leave the last rank most of the work. So the ring
    holds stripes instead: every rank's queries then see half of every rank's keys.
    """

    group: Group
    given: list[range]
    held: list[range]
    options: dict[str, Any]
    kv_lens: torch.Tensor | None
    seed: int
    common: dict[str, Any]

    def _stripe_in_slice(self, stripe: int, owner: int) -> range:
        """The indices, in the slice of rank `owner`, of the tokens of one stripe."""
        tokens = self.given[owner]
        return range((stripe - tokens.start) % self.group.size, len(tokens), self.group.size)

    def deal(self, x: torch.Tensor) -> torch.Tensor:
        """From the tokens that this rank was given to those that it holds."""
        if self.held == self.given:
            return x
        rank, size = self.group.rank, self.group.size
        outgoing = {p: x[..., self._stripe_in_slice(p, rank).start :: size, :] for p in range(size)}
        incoming = {p: _with_length(x, len(self._stripe_in_slice(rank, p))) for p in range(size)}
        return torch.cat(Transfer(self.group, outgoing, incoming).wait(), dim=-2)

    def collect(self, x: torch.Tensor) -> torch.Tensor:
        """The inverse of `deal`."""
        if self.held == self.given:
            return x
        rank, size = self.group.rank, self.group.size
        counts = [len(self._stripe_in_slice(rank, peer)) for peer in range(size)]
        places = [self._stripe_in_slice(peer, rank) for peer in range(size)]
        outgoing = dict(enumerate(x.split(counts, dim=-2)))
        incoming = {peer: _with_length(x, len(place)) for peer, place in enumerate(places)}
        result = _with_length(x, len(self.given[rank]))
        for place, piece in zip(
            places, Transfer(self.group, outgoing, incoming).wait(), strict=True
        ):
            result[..., place.start :: size, :] = piece
        return result

    def pass_on(self, block: Sequence[torch.Tensor], source: int, tag: int) -> list[Transfer]:
        """Sends on tensors that began on rank `source`, and receives those of the rank before."""
        rank, size = self.group.rank, self.group.size
        length = len(self.held[source - 1])
        return [
            Transfer(
                self.group, {(rank + 1) % size: x}, {(rank - 1) % size: _with_length(x, length)}, n
            )
            for n, x in enumerate(block, tag)
        ]

    def circulate(
        self, k: torch.Tensor, v: torch.Tensor
    ) -> Iterator[tuple[int, torch.Tensor, torch.Tensor]]:
        """Yields each rank and its k and v. The next pair travels while the caller computes."""
        for step in range(self.group.size):
            source = (self.group.rank - step) % self.group.size
            arriving = self.pass_on((k, v), source, 0) if step + 1 < self.group.size else None
            yield source, k, v
            if arriving:
                k, v = _received(arriving)

    def options_for(self, source: int) -> dict[str, Any]:
        """The options for this rank's queries on the keys of `source`."""
        options, keys = dict(self.options), self.held[source]
        if options["causal"]:  # key i of a later stripe comes just after query i
            options["q_offset"] = 0 if source <= self.group.rank else -1
        if self.kv_lens is not None:
            options["kv_lens"] = (-((keys.start - self.kv_lens) // keys.step)).clamp(0, len(keys))
        if options["dropout"]:  # ranks often share PyTorch's seed, and must not share masks
            options["seed"] = hash((self.seed, self.group.rank, source)) % (1 << 63)
        return options


def _received(transfers: list[Transfer]) -> list[torch.Tensor]:
    return [transfer.wait()[0] for transfer in transfers]


class _RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, ring: _Ring
    ) -> torch.Tensor:
        q, k, v = ring.deal(q), ring.deal(k), ring.deal(v)
        parts = (
            attention_forward(q, keys, values, wide=True, **ring.options_for(source))
            for source, keys, values in ring.circulate(k, v)
        )
        out, normalizer = next(parts)
        for part in parts:
            merge(out, normalizer, *part)
        out = out.to(q.dtype)
        ctx.save_for_backward(q, k, v, out, normalizer)
        ctx.ring = ring
        return ring.collect(out)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_out: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        ring: _Ring = ctx.ring
        q, k, v, out, normalizer = ctx.saved_tensors
        ring.group.agree("the backward of ring_attention", ring.common)
        grad_out = ring.deal(grad_out)
        grad_q = torch.zeros_like(q, dtype=normalizer.dtype)
        arriving: list[Transfer] = []
        for source, keys, values in ring.circulate(k, v):
            options = ring.options_for(source)
            part = attention_backward(
                q, keys, values, out, normalizer, grad_out, wide=True, **options
            )
            grad_q += part.q
            # The gradients of k and v follow them a step behind, and end on the rank they began on.
            for ours, earlier in zip((part.k, part.v), _received(arriving), strict=False):
                ours += earlier
            arriving = ring.pass_on((part.k, part.v), source, 2)
            del part
        return *(ring.collect(x.to(q.dtype)) for x in (grad_q, *_received(arriving))), None
