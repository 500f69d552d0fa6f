"""The error for what this installation, system or device can't do."""


class UnsupportedError(RuntimeError):
    """The pool, or offloading, isn't available here. The message says why, and what does work."""
