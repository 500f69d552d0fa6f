"""jaxpr -> graph -> nodes -> schedule -> stages -> placement. A plan is plain data. Private."""
