"""Both ends of the control port, on which worker 0 hears the other workers and the operator."""

import contextlib
import hmac
import http.client
import threading
import time
from collections.abc import Callable
from http import HTTPStatus

from roundel.agent import protocol
from roundel.agent.coordinator import Coordinator
from roundel.agent.protocol import Config, Directive, Report
from roundel.agent.server import Handler, Server


class Leader:
    def __init__(self, config: Config, *, host: str, token: str, wake: Callable[[], None]) -> None:
        self._coordinator = coordinator = Coordinator(workers=config.workers, gang=config.gang)
        self._lock = lock = threading.Lock()
        self.peer = "this worker"
        sync = self.sync

        class Control(Handler):
            def do_POST(self) -> None:
                offered = self.headers.get("Authorization", "").encode(errors="replace")
                if not hmac.compare_digest(offered, f"Bearer {token}".encode()):
                    self.answer(HTTPStatus.FORBIDDEN, b"wrong token")
                elif self.path == protocol.PROGRESS_PATH:
                    with lock:
                        progress = coordinator.progress()
                    self.answer(HTTPStatus.OK, protocol.encode(progress).encode())
                elif self.path == protocol.SYNC_PATH:
                    self._sync()
                else:
                    self.answer(HTTPStatus.NOT_FOUND)

            def _sync(self) -> None:
                try:
                    directive = sync(protocol.decode(Report, self.body()))
                except ValueError as error:
                    self.answer(HTTPStatus.BAD_REQUEST, str(error).encode())
                    return
                self.answer(HTTPStatus.OK, protocol.encode(directive).encode())
                if directive.members or directive.outcome:
                    wake()

        self._server = Server(host, config.control_port, Control)

    def sync(self, report: Report) -> Directive:
        with self._lock:
            return self._coordinator.hear(report, time.monotonic())

    def close(self) -> None:
        """A worker that is owed the outcome counts as told before its answer has left."""
        self._server.finish_answers()


class Follower:
    def __init__(self, config: Config, *, token: str) -> None:
        self.peer, self._port, self._token = config.coordinator, config.control_port, token

    def sync(self, report: Report) -> Directive:
        """Raises OSError when worker 0 gives no answer."""
        # Before worker 0 is up, a Service may drop packets rather than refuse them.
        connection = http.client.HTTPConnection(self.peer, self._port, timeout=1 if report.state == "waiting" else 5)
        try:
            with contextlib.closing(connection):
                connection.connect()
                connection.sock.settimeout(10)
                headers = {"Authorization": f"Bearer {self._token}"}
                connection.request("POST", protocol.SYNC_PATH, protocol.encode(report).encode(), headers)
                response = connection.getresponse()
                body = response.read()
            if response.status != HTTPStatus.OK:
                raise ValueError(f"{response.status} {body[:200]!r}")
            directive = protocol.decode(Directive, body)
        except (http.client.HTTPException, ValueError) as error:
            raise OSError(error) from error
        if directive.members:
            self.peer = directive.members[0].address
        return directive

    def close(self) -> None:
        """No connection is kept."""
