"""Run a test's function on real processes, with a time limit."""

from pathlib import Path

import torch
import torch.distributed as dist

from tests.forked import Job

ROOT = Path(__file__).parent.parent


def run_ranks(fn, world, *args, timeout=180, gpu=False, connected=True):
    """Call fn(*args), a top-level function, in `world` processes. Unless `connected` by gloo, they wait for a Mesh."""
    with Job(_in_group, fn, args, connected, world=world, limit=timeout, gpu=gpu) as job:
        while None in (codes := [process.exitcode for process in job.ranks]) and not any(codes) and job.has_time():
            job.ranks[codes.index(None)].join(0.05)
        assert codes == [0] * world, f"exit codes {codes} (None: still running)\n{job.output[-20000:]}"


def _in_group(fn, args, connected):
    if connected:
        dist.init_process_group("gloo")
    torch.manual_seed(0)
    fn(*args)
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    dist.all_reduce(torch.zeros(1))  # a barrier on the host
