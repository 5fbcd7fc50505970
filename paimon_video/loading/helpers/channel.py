"""Messages between a trainer and one helper, over a socket pair that nobody else can reach."""

import pickle
import select
import socket
import struct
from collections.abc import Sequence
from typing import Any

_LENGTH = struct.Struct("<Q")


class Channel:
    """One thread at a time may send, and one receive. The other end's death is an `EOFError`."""

    def __init__(self, end: socket.socket) -> None:
        end.setblocking(True)  # Whatever `socket.setdefaulttimeout` says.
        self._socket = end
        self._poll = select.poll()
        self._poll.register(end, select.POLLIN)

    def send(self, message: Any, handles: Sequence[int] = ()) -> None:
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        data = _LENGTH.pack(len(data)) + data
        try:
            if handles:
                rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", *handles)
                data = data[self._socket.sendmsg([data], [rights], socket.MSG_NOSIGNAL) :]
            self._socket.sendall(data, socket.MSG_NOSIGNAL)
        except ConnectionError as error:
            raise EOFError from error

    def has_message(self, within_seconds: float) -> bool:
        return bool(self._poll.poll(within_seconds * 1000))

    def receive(self) -> tuple[bytes, list[int]]:
        """Return the next message, still pickled, and the descriptors that came with it."""
        try:
            head, handles, _, _ = socket.recv_fds(self._socket, _LENGTH.size, 1)
            (length,) = _LENGTH.unpack(head + self._exactly(_LENGTH.size - len(head)))
            return self._exactly(length), handles
        except ConnectionError as error:
            raise EOFError from error

    def _exactly(self, count: int) -> bytes:
        data = b""
        while len(data) < count:
            if not (more := self._socket.recv(count - len(data), socket.MSG_WAITALL)):
                raise EOFError
            data += more
        return data

    def close(self) -> None:
        self._socket.close()
