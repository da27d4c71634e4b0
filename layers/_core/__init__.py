"""What `parallel` and `zoo` may use of `layers` beside its public names. It is private, and any of it may change.

The folder holds what all layers build on: the transforms, and torch's private interfaces. Code in `layers` imports from
the modules themselves, never from this list.
"""

from layers._adapters.ops import HIGHEST_PAIRED_RANK, PAIRED
from layers._attention import decoding, prefill
from layers._attention import rules as attention_rules
from layers._attention.api import Options, check_inputs, gains_from_hints, with_options, worth_asking
from layers._attention.block import Block, Queries
from layers._attention.in_turn import backward_in_turn, gains_in_turn
from layers._attention.rules import Maybe
from layers._attention.scores import Dense
from layers._attention.stacking import stacked, unstacked
from layers._core.batched import Batched, BatchedLoop
from layers._core.call import FlatCall, parts_by_name
from layers._core.dtypes import at_least_float32
from layers._core.flat import Choice, Flat, Tensors, autocast_as, autocast_state, cut, is_inexact, replace, select
from layers._core.kernels import COMMUNICATING, KERNELS, register_kernel
from layers._core.lift import Build, Lifted, lift, lift_result
from layers._core.outline import outline
from layers._core.permute import permuted
from layers._core.python_state.effects import adopt_caches, moved, recording, replay, standing_in, writing_through
from layers._core.python_state.findings import Findings, Named, spoken
from layers._core.python_state.guard import Guard
from layers._core.python_state.origin import register_package
from layers._core.python_state.places import Place, Write
from layers._core.python_state.stored import stored_in
from layers._core.python_state.survey import Survey
from layers._core.python_state.traits import Traits
from layers._core.regions import KEEP, OFFLOADING, Loop, Mix, Remat, Shortcut, keep
from layers._core.remat import check_remat, recomputed, run_region
from layers._core.scan.loop import accumulator
from layers._core.state import ACTIVATION_TAPE, AMBIENT, CACHE_TAPE, COMPILER, TEMPLATE_STEPS, setting
from layers._core.torch.asserts import require
from layers._core.torch.dynamo import at_trace_time, in_graph, with_closed_function
from layers._core.torch.functorch import (
    differentiating,
    forward_mode_active,
    gradient_escapes,
    inside_jvp_rule,
    mapped_like,
    needs_gradient,
    outside_transforms,
    transforms_active,
    unwrap,
    versions,
    without_dead_wrappers,
)
from layers._core.torch.randomness import is_draw, point_to_seeded_draws
from layers._core.torch.tracing import (
    DependsOnValues,
    ForeignTensor,
    TensorSpec,
    collecting_rarely,
    default_device,
    import_compiler,
    inductor,
    is_fake,
    is_in_place,
    isolated,
    lean_inductor,
    prepare_for_gpu,
    trace,
)
from layers._core.torch.trees import (
    AttributeKey,
    register_pytree_node,
    tree_flatten,
    tree_flatten_with_path,
    tree_leaves,
    tree_map,
    tree_map_only,
    tree_unflatten,
)
from layers._experts import ops as expert_ops
from layers._experts.layer import SWIGLU_ALPHA, GroupedLinear, RoutedLogits, grouped_linear
from layers._experts.routing import BIAS, dtype_for, is_balancing_bias
from layers._experts.rules import grouped_outer_square
from layers._gated.ops import ADAPTED_GRADIENT, ADAPTED_PRODUCT, BLOCK, GRADIENT, PRODUCT, RANK_MULTIPLE, WIDTH_MULTIPLE
from layers._head.logits import check_divergence
from layers._head.norms import head_norms
from layers._head.ops import NO_TARGET
from layers._kernels.hopper import (
    FEWEST_ADAPTED_ROWS,
    FEWEST_ROWS,
    copy_rows,
    runs_gluon,
    takes_adapted_products,
    takes_fused_products,
)
from layers._kernels.thin_op import MOST_MATRICES, THIN_PRODUCTS, takes_thin_products
from layers._masks.branches import branches
from layers._masks.mask import Node, node_of
from layers._masks.predicate import indexed_by, result_reads
from layers._masks.resolve import Grid, intervals
from layers._masks.segments import check_integers, positions_in_documents
from layers._masks.structure import dense_form, reach, reads_rows
from layers._nn import nf4
from layers._nn.basic import Activation, LayerNorm, activate, linear, unit_rms
from layers._nn.float8 import MULTIPLE, Float8Linear
from layers._nn.replace import replace_in
from layers._nn.weights import Params, check_dtype, check_params, initial_weights, some
from layers._random.draws import as_seed, normal_rows
from layers._random.dropout import TokenDropout, check_rate, dropping, tile_of_places
from layers._recurrent.conv import ShortConv
from layers._recurrent.recurrence import Recurrence
from layers._recurrent.state import as_one_step, pass_state
