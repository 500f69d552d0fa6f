from ._errors import DataError
from ._format import read_images, read_labels, read_mean
from ._pictures import read_picture

__all__ = ["DataError", "read_images", "read_labels", "read_mean", "read_picture"]
