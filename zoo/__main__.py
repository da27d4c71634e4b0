"""`python -m zoo`, which torchrun can start too."""

from zoo._cli.main import main

main()
