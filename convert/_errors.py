"""The error that every data tool and reader raises for bad input."""


class DataError(ValueError):
    """A data file is missing, cut short or not what it should be."""
