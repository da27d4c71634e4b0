"""Train a language model: the same program as `zoo train`. `python train.py --help` lists the flags."""

import sys

from zoo._cli.main import run

if __name__ == "__main__":
    run("train", sys.argv[1:], "train.py")
