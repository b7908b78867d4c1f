"""What the ranks of a group say to each other."""

import json
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist

# Every rank's message has this size, since a collective on unequal sizes ends the process.
_MESSAGE_BYTES = 2048


class Group:
    """A process group, and this rank's place in it."""

    def __init__(self, handle: dist.ProcessGroup | None) -> None:
        self.handle = handle
        self.rank = dist.get_rank(handle)
        self.size = dist.get_world_size(handle)
        if self.rank < 0:
            raise ValueError("this process is not a member of `group`")

    def __deepcopy__(self, memo: Any) -> "Group":
        return self  # a copy of a layer talks to the same ranks

    def agree(self, call: str, common: Mapping[str, Any], own: Any = None) -> list[Any]:
        """Returns every rank's `own`. Raises on every rank unless all make the same call.

        The transport checks no shapes, so this comes before any tensor is sent.
        """
        text = json.dumps([{"the call": call, **common}, own], default=str).encode()
        if len(text) > _MESSAGE_BYTES:
            raise ValueError(f"the arguments of {call} have too many axes")
        message = torch.frombuffer(bytearray(text.ljust(_MESSAGE_BYTES)), dtype=torch.uint8)
        messages = [torch.empty_like(message) for _ in range(self.size)]
        dist.all_gather(messages, message, self.handle)
        claims, owns = zip(*(json.loads(m.numpy().tobytes()) for m in messages), strict=True)
        for rank, claim in enumerate(claims):
            for name in claims[0] | claim:
                if claim.get(name) != claims[0].get(name):
                    raise ValueError(
                        f"the ranks disagree on {name}: rank 0 has {claims[0].get(name)}, "
                        f"and rank {rank} has {claim.get(name)}"
                    )
        return list(owns)

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        """The sum over the ranks, in a new tensor of at least f32."""
        dtype = torch.promote_types(tensor.dtype, torch.float32)
        total = tensor.to(dtype, copy=True, memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=self.handle)
        return total


class Transfer:
    """Tensors on their way between ranks. It starts at once and runs in the background.

    Transfers under way together need different tags. What a rank sends itself is not copied.
    """

    def __init__(
        self,
        group: Group,
        outgoing: Mapping[int, torch.Tensor],
        incoming: Mapping[int, torch.Tensor],
        tag: int = 0,
    ) -> None:
        self._incoming = dict(incoming)
        self._works: list[Any] = []
        for peer, tensor in incoming.items():
            if peer == group.rank:
                self._incoming[peer] = outgoing[peer]
            elif tensor.numel():
                self._works.append(dist.irecv(tensor, group=group.handle, group_src=peer, tag=tag))
        for peer, tensor in outgoing.items():
            if peer != group.rank and tensor.numel():
                dense = tensor.contiguous()
                self._works.append(dist.isend(dense, group=group.handle, group_dst=peer, tag=tag))

    def wait(self) -> list[torch.Tensor]:
        """Returns what came in. Raises if a rank has died, or is silent for the group's timeout."""
        while self._works:
            self._works.pop(0).wait()
        return list(self._incoming.values())
