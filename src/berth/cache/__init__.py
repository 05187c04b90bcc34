"""The objects of a cluster, and the only place where they meet the engine."""
