"""Makes a virtual environment with the checkout installed, from nothing but Python."""

import argparse
import hashlib
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
FLOOR = ROOT / "scripts" / "floor.txt"


def parser(description):
    result = argparse.ArgumentParser(description=description, allow_abbrev=False)
    result.add_argument(
        "--stack",
        choices=("newest", "floor"),
        default="newest",
        help="the newest releases (in .venv), or the oldest supported ones (in .venv-floor)",
    )
    return result


def prepare(stack, extra):
    """The environment's Python. Installs only what an earlier call has not."""
    if sys.version_info < (3, 10):  # noqa: UP036 (the point is to tell an older Python's user)
        sys.exit(f"This needs Python 3.10 or later, and {sys.executable} is {sys.version.split()[0]}.")
    home = ROOT / (".venv-floor" if stack == "floor" else ".venv")
    python = home / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    stamp = home / f"installed-{extra}"
    wanted = hashlib.sha256((ROOT / "pyproject.toml").read_bytes() + FLOOR.read_bytes()).hexdigest()
    if python.exists() and stamp.exists() and stamp.read_text() == wanted:
        return python

    print(f"Installing the {stack} stack into {home}. On Linux, PyTorch and CUDA's libraries take 6 GB.", flush=True)
    if not (python.exists() and any(home.glob("installed-*"))):
        run(sys.executable, "-m", "venv", home)
    run(python, "-m", "pip", "install", "--quiet", "uv")
    requirements = ["--editable", f".[{extra}]"]
    if stack == "floor":
        requirements += ["--constraint", FLOOR.relative_to(ROOT)]
    # uv is many times faster, but reads none of pip's settings, such as a private index.
    uv = [python, "-m", "uv", "pip", "install", "--quiet", "--python", python, *requirements]
    if subprocess.run(uv, cwd=ROOT, env={"UV_SYSTEM_CERTS": "1", **os.environ}).returncode:
        print("uv failed, so pip takes over.", flush=True)
        run(python, "-m", "pip", "install", *requirements)
    stamp.write_text(wanted)
    return python


def run(*command):
    """Runs `command` in the checkout, and exits with its status if it fails."""
    status = subprocess.run(command, cwd=ROOT).returncode
    if status:
        sys.exit(status)


if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("extras", nargs="+", help="the project's extras to install, such as test")
    options = arguments.parse_args()
    for name in options.extras:
        prepare(options.stack, name)
