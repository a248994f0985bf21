"""Starts the `flowtt` command without running the `__init__.py` of flowtt_torchrec.

That file imports TorchRec, which takes seconds, and raises if the installation is broken. `flowtt --help` and
`flowtt doctor` must do neither, so each subcommand imports only the modules that it needs.
"""

import importlib.util
import sys

PACKAGE = "flowtt_torchrec"


def main() -> None:
    spec = importlib.util.find_spec(PACKAGE)
    assert spec is not None, "the package is installed together with this module"
    # An empty module that knows the package's folder is all that Python needs to import the modules inside it.
    sys.modules.setdefault(PACKAGE, importlib.util.module_from_spec(spec))

    from flowtt_torchrec import cli

    cli.main()


if __name__ == "__main__":
    main()
