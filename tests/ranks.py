"""Run a test's function on real gloo processes, with a time limit."""

import importlib
import inspect
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def run_ranks(fn, world, *args, timeout=180):
    """Call fn(*args), a top-level function, in `world` processes that share a process group. Returns their output."""
    with tempfile.TemporaryDirectory() as folder:
        logs = [Path(folder, f"{rank}.log") for rank in range(world)]
        command = [sys.executable, __file__, inspect.getfile(fn), fn.__name__, json.dumps(args), f"{folder}/store"]
        shared = os.environ | {"WORLD_SIZE": str(world), "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
        processes = []
        for rank, log in enumerate(logs):
            with log.open("w") as output:
                processes.append(
                    subprocess.Popen(command, env=shared | {"RANK": str(rank)}, stdout=output, stderr=output)
                )
        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline:
            codes = [process.poll() for process in processes]
            if any(codes) or None not in codes:
                break
            time.sleep(0.05)
        for process in processes:
            process.kill()
            process.wait()
        outputs = [log.read_text() for log in logs]
    shown = "\n".join(f"--- rank {rank}\n{text[-5000:]}" for rank, text in enumerate(outputs))
    assert codes == [0] * world, f"exit codes {codes} (None: stopped, or past the {timeout} s limit)\n{shown}"
    return outputs


if __name__ == "__main__":
    sys.path[0] = str(ROOT)
    import torch
    import torch.distributed as dist

    path, name, arguments, store = sys.argv[1:]
    dist.init_process_group(
        "gloo", f"file://{store}", rank=int(os.environ["RANK"]), world_size=int(os.environ["WORLD_SIZE"])
    )
    torch.manual_seed(0)
    module = importlib.import_module(".".join(Path(path).resolve().relative_to(ROOT).with_suffix("").parts))
    getattr(module, name)(*json.loads(arguments))
    dist.barrier()
    sys.stdout.flush()
    os._exit(0)  # gloo's threads can abort the interpreter as it shuts down
