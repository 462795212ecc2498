"""Sets up a virtual environment, and runs ruff on everything and mypy and the import linter on the package."""

import environment

options = environment.parser(__doc__)
options.set_defaults(stack="floor")
python = environment.prepare(options.parse_args().stack, "lint")
environment.run(python, "-m", "ruff", "check")
environment.run(python, "-m", "ruff", "format", "--check")
environment.run(python, "-m", "mypy")
environment.run(python.with_name("lint-imports"), "--no-cache")
