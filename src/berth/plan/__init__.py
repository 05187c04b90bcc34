"""What the scheduler would do with files of manifests."""
