"""The backend's options as a command sees them: the environment's, ``--dump`` and ``--padding``."""

from pathlib import Path

from coda_inductor.cli.problem import Problem
from coda_inductor.debug import dump
from coda_inductor.debug.folder import DumpError
from coda_inductor.lowering.choice import KernelUnavailable, Target, require
from coda_inductor.options import Options, split


def checked(directory: Path | None, padding: str | None, capability: int | None) -> Options:
    """Finds bad values and an unwritable directory now, rather than after a model has been loaded."""
    try:
        options, _ = split({name: x for name, x in (("coda.dump", directory), ("coda.padding", padding)) if x})
        require(Target(options.kernels, capability, fp8=options.precision == "fp8"))
        if options.dump:
            dump.into(options.dump)
    except (ValueError, DumpError, KernelUnavailable) as error:
        raise Problem(str(error)) from error
    return options
