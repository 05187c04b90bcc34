"""Other schedulers' configurations, converted to VirtualClusters."""
