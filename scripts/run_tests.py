"""Sets up a virtual environment and runs the tests. Other arguments go to pytest."""

import os

import environment

options, rest = environment.parser(__doc__).parse_known_args()
python = environment.prepare(options.stack, "test")
# The tests' models are tiny, so processes use the cores better than threads do.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
environment.run(python, "-m", "pytest", "--numprocesses=auto", "--maxprocesses=4", "--dist=worksteal", *rest)
