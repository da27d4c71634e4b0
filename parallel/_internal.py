"""What `zoo` may use of `parallel` beside its public names. None of it is public, and any of it may change."""

from parallel._host_memory import bytes_on_host, is_from_to_host, on_accelerator, to_device, to_host
from parallel._jit.api import Jitted
from parallel._jit.backend.check import Miscompiled, refuse_idle_check
from parallel._jit.backend.executable import NoCompiler, check_compiler
from parallel._jit.backend.repeated import add_offloading, peak_with_repeats, pinned_with_repeats, traffic_with_repeats
from parallel._jit.backend.replay import captured, kernel_settings
from parallel._jit.backend.traffic import Traffic
from parallel._jit.loops.summation import summed
from parallel._jit.passes.donation import refuse_shared
from parallel._sharding.agreement import Disagreement, agree, naming_lost_ranks
from parallel._sharding.channel import Channel, arrive_together
from parallel._sharding.collectives import axes_in_scope, in_scope
from parallel._sharding.context import map_with_context
from parallel._sharding.launch import processes_on_host, warn_of_idle_tasks, world_size
from parallel._sharding.layouts import LayoutName, check_layout
from parallel._sharding.leaving import note_failure
from parallel._sharding.map_real import as_own_rank
from parallel._sharding.mesh import abstract_mesh, as_mesh, check_shard_over
from parallel._sharding.roll_call import ranks_by_default
from parallel._sharding.rows import as_rows_of, first_row, local_rows
from parallel._sharding.sharded import beside, placed_like
from parallel._sharding.shares import from_own_rows, from_rows, mesh_of, rows_held, share
from parallel._sharding.strategies import CHOICES, IndivisibleHeads, Strategy, check_strategy
from parallel._sharding.tokens import AXES
from parallel._torch.dtensor import is_dtensor, to_local
from parallel._torch.replicas import replicas_of
