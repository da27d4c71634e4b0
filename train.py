"""Train a language model: the same program as `zoo train`. `python train.py --help` lists the flags."""

import sys

from zoo._cli.main import start

if __name__ == "__main__":
    start("train", sys.argv[1:], "train.py")
