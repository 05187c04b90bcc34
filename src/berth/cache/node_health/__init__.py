"""What Berth learns of nodes from the pods that it puts there."""
