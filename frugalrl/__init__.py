"""What the scripts share: flags, environments and the run. Only the names in the stub are public.

Each is imported at its first use, so that a report does not wait for JAX. docs/architecture.md is
a map of the modules.
"""

import sys

if sys.platform == "win32":  # a run needs POSIX's file locks and signals
    raise ImportError(
        "FrugalRL does not run on Windows itself. Install it inside WSL2 (`wsl --install`), "
        "where it can use an NVIDIA card too."
    )

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
