"""Simulated machines, for the demo and the tests."""
