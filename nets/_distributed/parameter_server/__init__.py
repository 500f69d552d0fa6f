"""Asynchronous training on Ray: workers compute gradients, and servers apply them.

Nothing else imports Ray, and this folder only does once such a run starts.
"""

from .launch import train_asynchronously
from .options import WorkerOptions

__all__ = ["WorkerOptions", "train_asynchronously"]
