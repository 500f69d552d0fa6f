"""`shoehorn download`: fetches published data sets, and verifies their checksums."""

from .published import download

__all__ = ["download"]
