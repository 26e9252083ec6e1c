"""Holds the memory in which ranks keep their checkpoints, so that it outlives them. It vanishes with the agent."""

import contextlib
import secrets
import socket
import threading

from roundel.telemetry import keeping


def serve() -> str:
    """Gives the address. Whoever sends a name there gets the file of that name, which is empty at first."""
    address, files = f"roundel-{secrets.token_hex(16)}", dict[bytes, int]()
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    listener.bind(f"\0{address}")
    listener.listen(256)

    def hand_out() -> None:
        while True:
            with contextlib.suppress(OSError), listener.accept()[0] as link:
                link.settimeout(5)
                if keeping.is_own_user(link) and (name := link.recv(256)):
                    if name not in files:
                        files[name] = keeping.new_file(keeping.LABEL)
                    socket.send_fds(link, [b"."], [files[name]])

    threading.Thread(target=hand_out, daemon=True).start()
    return address
