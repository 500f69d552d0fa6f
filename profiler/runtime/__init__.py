"""Compiles, measures and runs what the planner lays out. Private."""
