"""Names for the keys of a `state_dict` that are not buffers."""

from collections.abc import Iterator

from torch import Tensor, nn


class WithStandIns(nn.Module):
    """`torch.distributed.checkpoint` asks each module for its own buffers, to learn its keys."""

    def _stand_ins(self) -> dict[str, Tensor]:
        """An empty buffer for each such key, which loading takes for an absent one."""
        raise NotImplementedError

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        yield from super().named_buffers(prefix, recurse, remove_duplicate)
        if recurse:
            return
        for name, empty in self._stand_ins().items():
            yield f"{prefix}.{name}" if prefix else name, empty
