"""VirtualClusters: their spec and their status."""
