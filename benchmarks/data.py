"""How tokenizing and packing scale with the corpus: time, and peak anonymous memory (Linux).

    python benchmarks/data.py                                       # 100 MB, 1 GB, and one document of 100 MB
    python benchmarks/data.py --tokenizer HuggingFaceTB/SmolLM2-135M --megabytes 3 30 --document 30

The text is that of Python's standard library, repeated. Each case runs in a process of its own, with an empty cache,
and its files are deleted after it. Mapped pages of the cache are not counted, as the system can drop them at will.
"""

import argparse
import csv
import json
import os
import random
import re
import subprocess
import sys
import sysconfig
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path


def texts(megabytes: float) -> Iterator[str]:
    """Documents of log-normal length, 4 kB on average."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    source, rng, left = "".join(file.read_text("utf-8") for file in files), random.Random(0), int(megabytes * 1e6)
    while left > 0:
        start = rng.randrange(len(source))
        yield (text := source[start : start + min(left, 1 + int(rng.lognormvariate(7.8, 1)))])
        left -= len(text.encode())


def write(path: Path, megabytes: float) -> None:
    with open(path, "w", encoding="utf-8", newline="") as file:
        if path.suffix == ".txt":
            file.writelines(texts(megabytes))
        elif path.suffix == ".jsonl":
            file.writelines(json.dumps({"text": text}) + "\n" for text in texts(megabytes))
        elif path.suffix == ".json":
            file.writelines("[,"[n > 0] + json.dumps({"text": text}) for n, text in enumerate(texts(megabytes)))
            file.write("]")
        else:
            file.write("text\r\n")
            csv.writer(file).writerows([text] for text in texts(megabytes))


def measure(path: str, name: str | None) -> dict[str, float]:
    import parallel
    import zoo

    def anonymous() -> float:
        return int(re.findall(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024

    def run() -> None:
        zoo.batches(path, tokenizer, parallel.Buckets.up_to(4096, 32768))[0]

    def watch() -> None:
        while True:
            result["peak"] = max(result["peak"], anonymous())
            time.sleep(0.01)

    tokenizer = zoo.load_tokenizer(name) if name else zoo.Tokenizer.bytes()
    result = {"before": anonymous(), "peak": 0.0}
    threading.Thread(target=watch, daemon=True).start()
    for prefix in ("", "cached "):
        cpu, wall = time.process_time(), time.perf_counter()
        run()
        result |= {f"{prefix}cpu": time.process_time() - cpu, f"{prefix}wall": time.perf_counter() - wall}
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokenizer", help="a checkpoint; by default bytes")
    parser.add_argument("--megabytes", type=float, nargs="*", default=[100, 1000], help="sizes of the corpus")
    parser.add_argument("--document", type=float, default=100, help="megabytes of one document; 0 for none")
    parser.add_argument("--format", choices=["jsonl", "json", "csv"], default="jsonl")
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.measure:
        return print(json.dumps(measure(flags.measure, flags.tokenizer)))

    print("| data | CPU s | wall s | again, from the cache | MiB at the start | peak MiB |\n" + "|---" * 6 + "|")
    cases = [(flags.format, size) for size in flags.megabytes] + [("txt", flags.document)] * (flags.document > 0)
    for suffix, size in cases:
        with tempfile.TemporaryDirectory() as folder:
            write(path := Path(folder, f"data.{suffix}"), size)
            command = [sys.executable, *sys.argv, "--measure", str(path)]
            got = json.loads(subprocess.check_output(command, env=os.environ | {"FUNCZOO_CACHE": folder}))
        name = f"{size:,g} MB, {'one document' if suffix == 'txt' else suffix}"
        times = " | ".join(f"{got[key]:.2f}" for key in ("cpu", "wall", "cached wall"))
        print(f"| {name} | {times} | {got['before']:,.0f} | {got['peak']:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
