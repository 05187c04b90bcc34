"""Berth places whole jobs on devices that are close together."""
