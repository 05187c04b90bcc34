"""What Berth reports of a workload and of the cluster."""
