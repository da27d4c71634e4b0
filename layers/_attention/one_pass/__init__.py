"""Attention's backward pass for heads of 64 on Hopper: five products for each tile, where `triton_kernels` takes seven.

    launch   `backward`: allocate, and start the kernels
    staging  small kernels that run before and after
    kernel   the pass itself, in Gluon

Each tile of keys adds its share of dq in memory, in an order that varies, so the last bits differ from run to run.
"""

from layers._attention.one_pass.launch import backward, supports

__all__ = ["backward", "supports"]
