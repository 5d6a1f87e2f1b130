"""Splitting a batch among replicas, running them, and joining what they return."""
