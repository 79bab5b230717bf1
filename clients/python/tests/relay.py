"""A TCP relay to a server's gRPC listener that can lose replies."""

import socket
import threading
from contextlib import suppress

FRAME_HEADER_BYTES = 9
DATA_FRAME = 0


class Relay:
    def __init__(self, target):
        self.replies_to_lose = 0
        """Each is lost by closing its connection, after the server has acted."""
        self.lost = 0
        self._target = ("127.0.0.1", int(target.rpartition(":")[2]))
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                far = socket.create_connection(self._target)
                for direction in (self._pass_requests, self._pass_replies):
                    threading.Thread(target=direction, args=(near, far), daemon=True).start()

    def _pass_requests(self, near, far):
        with suppress(OSError):
            while chunk := near.recv(65536):
                far.sendall(chunk)
            far.shutdown(socket.SHUT_RDWR)

    def _pass_replies(self, near, far):
        with suppress(OSError), near, far, far.makefile("rb") as frames:
            while len(header := frames.read(FRAME_HEADER_BYTES)) == FRAME_HEADER_BYTES:
                payload = frames.read(int.from_bytes(header[:3]))
                if header[3] == DATA_FRAME and self.replies_to_lose > 0:
                    self.replies_to_lose -= 1
                    self.lost += 1
                    break
                near.sendall(header + payload)
            near.shutdown(socket.SHUT_RDWR)
