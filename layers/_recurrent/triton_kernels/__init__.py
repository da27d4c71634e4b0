"""Gated DeltaNet's and Mamba-2's recurrences in Triton, for GPUs from Ampere on, and on a CPU under TRITON_INTERPRET=1.

This is chunkwise linear attention with a decay for each head (Dao and Gu, arXiv:2405.21060), and for DeltaNet the delta
rule in its UT form (Yang et al., arXiv:2406.06484 and 2412.06464). For a chunk, and the state S [V, K] before it:

    R = v − from_start · k Sᵀ                           what S gets wrong
    Z = R − G (β R)                                     what is still wrong after the chunk's earlier writes
    y = from_start · q Sᵀ + (q kᵀ ⊙ between) (β Z)
    S ← from_start[last] · S + (to_end · β Z)ᵀ k

Here G = (I + A β)⁻¹ A, where A is k kᵀ ⊙ between below the diagonal. Mamba-2 erases nothing, so it has Z = v and β = 1.
The backward pass has the same form with time reversed. There Y, the gradient of β Z, takes the place of Z, and the same
G serves, transposed. So dv = β Y and dβ = Z · Y, and nothing is divided by β.

    launch      `forward` and `backward`: allocate, and start the kernels
    tiles       where a program works, and reading and writing its tiles
    gates       the decays within a chunk, and their gradient
    solve       G
    states      S or its gradient before each chunk, and Z or Y: the only kernel that takes chunks in turn
    read        y, and Mamba-2's gradient of v
    gradients   those of q and k
    tuning      tile sizes
    conv        the short convolution in front of the recurrence

Shortcomings: a state for each chunk passes through memory, and the backward pass computes them again. `states` has a
program for each row, head and 64 values, so one row with few heads leaves much of a GPU idle.

No kernel adds with atomics, so results are the same from run to run. Names of pointers are capitalised.
"""

from layers._recurrent.triton_kernels.launch import backward, forward

__all__ = ["backward", "forward"]
