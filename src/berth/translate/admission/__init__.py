"""What happens to a pod or a workload as it is created."""
