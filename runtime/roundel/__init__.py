"""Distributed training on Kubernetes. Training scripts import `roundel.torch`; this module imports no framework."""

__version__ = "0.1.0"
