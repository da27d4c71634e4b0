"""Attention in Triton, for any `Scores`. Runs on GPUs from Ampere on, and on a CPU under TRITON_INTERPRET=1.

    launch        allocate, and start the kernels
    kernels       the output, the query gradient, and the key and value gradients
    second_order  the tangents of those three
    programs      what a program owns, and how it walks over the rest
    tiles         reading and writing one tile of q, k or v
    words         numbers for each token, passed from one kernel to another
    scoring       masks and score changes, for one tile
    schedule      which tiles a program visits when the mask is an interval per query
    tile_table    the same when there is a predicate
    codegen       a predicate as Triton source, which calls `arithmetic`
    score_mod     the same for a score's program, with its derivatives
    special       the functions that both take from libdevice
    tuning        tile sizes
    unrounded     the digits that a large lse loses in float32
    merging       one result from those for two intervals
    decode        one query against a cache

Results are the same from run to run, but for the gradient of what a `score_mod` reads. Pointers have capitals.
"""

from layers._attention.triton_kernels.launch import backward, forward, hessian_product, tangent
from layers._attention.triton_kernels.merging import merge_
from layers._attention.triton_kernels.unrounded import unrounded_lse

__all__ = ["backward", "forward", "hessian_product", "merge_", "tangent", "unrounded_lse"]
