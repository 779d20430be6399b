"""How torch.export reads `dynamic_shapes`."""

from .names import offer

__getattr__ = offer(
    "torch.export.dynamic_shapes:_check_dynamic_shapes",
    "torch.export.dynamic_shapes:_tree_map_with_path",
)
