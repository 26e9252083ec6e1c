"""The agent's sockets: small HTTP servers on threads, and ports held free for the ranks."""

import socket
import socketserver
import sys
import threading
import time
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any

_LARGEST_BODY = 1 << 20


def _family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def reserve_port(host: str) -> socket.socket:
    """While this socket is open the kernel gives its port to nobody, but a server that asks for it may listen."""
    holder = socket.socket(_family(host))
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind((host, 0))
    return holder


class Handler(BaseHTTPRequestHandler):
    def body(self) -> bytes:
        length = int(self.headers.get("Content-Length", 0))
        if not 0 <= length <= _LARGEST_BODY:
            raise ValueError(f"a message may have {_LARGEST_BODY} bytes at most")
        return self.rfile.read(length)

    def answer(self, status: HTTPStatus, body: bytes = b"") -> None:
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        """The pod's log belongs to the ranks."""


class Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = 4096

    def __init__(self, host: str, port: int, handler: type[BaseHTTPRequestHandler]) -> None:
        self.address_family = _family(host)
        self._answering: set[threading.Thread] = set()
        super().__init__((host, port), handler)
        self.port: int = self.server_address[1]
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def get_request(self) -> tuple[socket.socket, Any]:
        connection, address = super().get_request()
        connection.settimeout(10)
        return connection, address

    def process_request_thread(self, request: Any, client_address: Any) -> None:
        self._answering.add(thread := threading.current_thread())
        try:
            super().process_request_thread(request, client_address)
        finally:
            self._answering.discard(thread)

    def finish_answers(self) -> None:
        """Gives the requests under way a second to finish."""
        deadline = time.monotonic() + 1
        for thread in list(self._answering):
            thread.join(max(0.0, deadline - time.monotonic()))

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exc_info()[1], OSError | ValueError):  # Those are the client's.
            super().handle_error(request, client_address)
