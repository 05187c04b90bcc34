"""What the scheduler reports of the cluster, for `berth status` and the dashboard."""
