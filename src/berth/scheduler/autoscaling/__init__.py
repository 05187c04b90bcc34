"""The writes that cluster-autoscaler and Karpenter read."""
