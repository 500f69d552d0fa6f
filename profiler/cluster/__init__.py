"""Spreads a training step over the devices of a cluster, as replicas of pipelined stages."""
