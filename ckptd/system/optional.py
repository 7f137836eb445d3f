"""Libraries that an installation may lack."""

from importlib import import_module

from ckptd.types.errors import CkptdError


def lacking(*modules: str) -> str | None:
    """Return the first of these modules that cannot be imported, if any."""
    for module in modules:
        try:
            import_module(module)
        except ImportError:
            return module
    return None


def require(what: str, *modules: str) -> None:
    if module := lacking(*modules):
        raise CkptdError(f"{what} needs {module}, which is not installed. `pip install {module}`.")
