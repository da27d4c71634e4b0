"""Every rewrite between a trace and Inductor, in the order in which they run. None changes more than rounding.

A graph goes through three stages. "whole" is the traced function, in which blocks and loops are opaque calls. "order"
is that graph and then each block's, once it is known that the trace needs an executable. "piece" is each run of
ordinary operations that goes to Inductor. A summation's body goes through the first two stages with its caller.
"""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from torch import fx

from parallel._jit.ir import graphs
from parallel._jit.loops.summation import summations
from parallel._jit.passes.accumulation import accumulate_early
from parallel._jit.passes.adapted_gates import fuse_adapted_gates
from parallel._jit.passes.adapters import join_thin_products, pair_thin_products
from parallel._jit.passes.cast_motion import move_casts
from parallel._jit.passes.cse import eliminate_common_subexpressions
from parallel._jit.passes.donation import donate
from parallel._jit.passes.fusions import fuse_products
from parallel._jit.passes.gather_casts import cast_before_gathers
from parallel._jit.passes.narrowing import narrow_early
from parallel._jit.passes.offload import offload
from parallel._jit.passes.products import accumulate_products, decompose_thin_products, zero_ignored_addends
from parallel._jit.passes.schedule import schedule
from parallel._jit.passes.sharing import share_products
from parallel._jit.passes.thin import join_decoding_products
from parallel._jit.passes.updates import cancel_round_trips, update_in_turn

Stage = Literal["whole", "order", "piece"]


class Options(NamedTuple):
    donated: Sequence[int] = ()  # the places of these among the graph's inputs
    offloads: float = 0  # bytes of the host's memory for blocks' inputs
    stored: int = 0  # how many of the last results go into Python state, and so not into a donated input
    summing: bool = False  # whether the graph is a summation's body
    reruns: bool = False  # whether blocks' inputs that the host has no room for are made again


# A pass changes its graph, or returns another.
_PASSES: list[tuple[Stage, Callable[[fx.Graph, Options], fx.Graph | None]]] = [
    # Blocks' tangents and higher orders read the products that earlier calls made.
    ("whole", lambda graph, _: share_products(graph)),
    # Common subexpressions among scalars, such as the gradient's norm. Anything larger would be held meanwhile.
    ("whole", lambda graph, _: eliminate_common_subexpressions(graph, graphs.is_scalar)),
    # Dead code.
    ("whole", lambda graph, _: graphs.eliminate_dead_code(graph)),
    # Weights are gathered in the dtype in which they are used.
    ("whole", lambda graph, _: cast_before_gathers(graph)),
    # Cast motion: casts move into or out of blocks, to where they fuse with a loop that runs anyway.
    ("whole", lambda graph, _: move_casts(graph)),
    # Blocks' inputs wait for the backward pass in the host's memory.
    ("whole", lambda graph, options: offload(graph, options.offloads, options.reruns) if options.offloads else None),
    # State that waits on the host is fetched once, and goes back once.
    ("whole", lambda graph, _: cancel_round_trips(graph)),
    # Results are stored into donated inputs.
    ("whole", lambda graph, options: donate(graph, options.donated, options.stored) if options.donated else None),
    # Updates that transfers or gathers would cut into layers run one weight at a time.
    ("whole", lambda graph, _: update_in_turn(graph)),
    # Gathers start a block early, sums become reduce-scatters, waits move as late as they can, and buckets form.
    ("order", lambda graph, _: schedule(graph)),
    # What waits for a cast to bfloat16 is cast before the next block runs.
    ("order", lambda graph, _: narrow_early(graph)),
    # A gradient is added to its total right after the block that made it.
    ("order", lambda graph, options: accumulate_early(graph) if options.summing else None),
    # addmm with beta=0 must not read its first operand, which Inductor would.
    ("piece", lambda graph, _: zero_ignored_addends(graph)),
    # On a CPU, a few rows times a large matrix become sums.
    ("piece", lambda graph, _: decompose_thin_products(graph)),
    # On Hopper, they become one launch for the matrices that read the same rows.
    ("piece", lambda graph, _: join_decoding_products(graph)),
    # Adapters that share an input read it once.
    ("piece", lambda graph, _: join_thin_products(graph)),
    # On Hopper, a gated MLP's adapters and its activation join its matrix products.
    ("piece", lambda graph, _: fuse_adapted_gates(graph)),
    # On Hopper, a gated MLP's activation joins its matrix products.
    ("piece", lambda graph, _: fuse_products(graph)),
    # On Hopper, an adapter's backward pass reads its layer's cotangent once.
    ("piece", lambda graph, _: pair_thin_products(graph)),
    # The products of a layer and of its adapter add into one result.
    ("piece", lambda graph, _: accumulate_products(graph)),
]


def run_passes(stage: Stage, graph: fx.Graph, options: Options = Options()) -> fx.Graph:  # noqa: B008
    for loop in summations(graph):
        loop.graph = run_passes(
            stage, loop.graph, Options(offloads=options.offloads, summing=True, reruns=options.reruns)
        )
    for _, rewrite in (each for each in _PASSES if each[0] == stage):
        graph = rewrite(graph, options) or graph
    return graph
