"""Training a classifier on several devices: as a pipeline, or with parameter servers."""

from .parameter_server import WorkerOptions, train_asynchronously
from .pipeline import ClusterOptions, train_pipelined

__all__ = ["ClusterOptions", "WorkerOptions", "train_asynchronously", "train_pipelined"]
