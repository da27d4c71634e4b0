"""`python -m zoo.harness`: the harness's own command line, which then knows `--model funczoo`."""

from lm_eval.__main__ import cli_evaluate

cli_evaluate()
