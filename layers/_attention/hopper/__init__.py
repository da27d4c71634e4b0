"""Attention for Hopper, in Gluon: half precision, one interval of keys for each query, and an optional softcap.

    launch        `forward` and `backward`: allocate, and start the kernels
    tuning        tile sizes and buffers for each width of head
    attend        the forward pass
    one_pass      the backward pass in five products a tile, for heads of up to 128
    two_pass      the backward pass in seven, for wider heads and for results that must repeat
    over_keys     what feeds a program that owns queries
    over_queries  what feeds a program that owns keys
    staging       small kernels that run before and after the backward pass
    parts         products, masks and stores

The design is FlashAttention-3's (Shah et al. 2024): a program's warps have separate jobs, and meet only at barriers in
shared memory. Single warps load tiles. *Groups* of four warps multiply 64 rows each, and one group's exponentials
overlap another's products. Names of pointers and of the copy engine's descriptors are capitalised.
"""

from layers._attention.hopper.launch import backward, forward, supports, supports_backward
from layers._attention.hopper.tuning import fits_one_pass

__all__ = ["backward", "fits_one_pass", "forward", "supports", "supports_backward"]
