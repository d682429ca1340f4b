"""The row decoder on the device: its weights, the tables that are built from them, and the kernel's calls."""
