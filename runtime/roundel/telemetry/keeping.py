"""How a rank gets memory that its agent holds on to."""

import os
import socket
import struct

VARIABLE = "ROUNDEL_KEEPER"
LABEL = "roundel-checkpoint"
_CLOSE_ON_EXEC = 1


def new_file(label: str) -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create(label)
    import ctypes  # Conda's Pythons lack that function, and some others this module.

    if (fd := int(ctypes.CDLL(None, use_errno=True).memfd_create(label.encode(), _CLOSE_ON_EXEC))) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd


def open_file(name: str) -> int:
    """The same file for the same name, in every generation. Without an agent it is a new one."""
    if not (address := os.environ.get(VARIABLE)):
        return new_file(LABEL)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as link:
        link.connect(f"\0{address}")
        link.send(name.encode())
        return socket.recv_fds(link, 1, 1, socket.MSG_CMSG_CLOEXEC)[1][0]


def is_own_user(link: socket.socket) -> bool:
    _, user, _ = struct.unpack("3i", link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return bool(user == os.geteuid())
