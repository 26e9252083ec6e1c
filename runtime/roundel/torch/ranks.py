"""This process's place in the job."""

from roundel.comm.engine import placement


def rank() -> int:
    return placement().rank


def size() -> int:
    return placement().size


def local_rank() -> int:
    """The rank within this worker, and so the index of the GPU to use."""
    return placement().local_rank


def local_size() -> int:
    return placement().local_size


def cross_rank() -> int:
    """The index of this worker."""
    return placement().cross_rank


def cross_size() -> int:
    """The number of workers."""
    return placement().cross_size
