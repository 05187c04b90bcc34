"""Whose turn is it, and does it start, preempt, reserve or wait?"""
