"""Torch's higher-order operators."""

from .names import offer

__getattr__ = offer(
    "torch._higher_order_ops.cond:cond_op",
    "torch._higher_order_ops.scan:scan_op",
    "torch._higher_order_ops.utils:_maybe_compile_and_run_fn",
    "torch._higher_order_ops.utils:reenter_make_fx",
    "torch._higher_order_ops.while_loop:while_loop_op",
    "torch._higher_order_ops.wrap:dynamo_bypassing_wrapper",
    "torch._higher_order_ops.wrap:tag_activation_checkpoint",
)
