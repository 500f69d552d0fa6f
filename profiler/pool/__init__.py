"""The native allocator, its tiers, the seam into XLA and the copy streams. Private."""
