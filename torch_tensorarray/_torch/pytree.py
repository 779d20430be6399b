"""Pytrees."""

from .names import offer

__getattr__ = offer(
    "torch.utils._pytree:TreeSpec",
    "torch.utils._pytree:keystr",
    "torch.utils._pytree:register_pytree_node",
    "torch.utils._pytree:tree_flatten",
    "torch.utils._pytree:tree_leaves",
    "torch.utils._pytree:tree_map",
    "torch.utils._pytree:tree_map_only",
    "torch.utils._pytree:tree_unflatten",
)
