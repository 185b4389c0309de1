"""The sandbox's end of the tunnel: it carries TCP connections over its standard input and output.

This text runs on the image's Python, so it keeps to the syntax and library of 3.6.
"""

import contextlib
import itertools
import os
import queue
import socket
import struct
import sys
import threading

HEADER = struct.Struct("!BII")  # kind, connection, size of what follows
READY, OPEN, DATA, ACK, CLOSE = range(5)  # READY holds the port where others hold the connection
CHUNK = 65536  # the most that one DATA frame holds
WINDOW = 32  # DATA frames that one connection may have under way in each direction
MAX_CONNECTIONS = 128

_output = threading.Lock()


def send(kind: int, number: int, data: bytes = b"") -> None:
    with _output:
        sys.stdout.buffer.write(HEADER.pack(kind, number, len(data)) + data)
        sys.stdout.buffer.flush()


class Client:
    def __init__(self, number: int, link: socket.socket) -> None:
        self.number = number
        self.link = link
        self.credit = threading.Semaphore(WINDOW)
        self.inbox: queue.Queue[bytes] = queue.Queue()

    def upload(self) -> None:
        with contextlib.suppress(OSError):
            for data in iter(lambda: self.link.recv(CHUNK), b""):
                self.credit.acquire()
                send(DATA, self.number, data)
        send(CLOSE, self.number)

    def download(self) -> None:
        with contextlib.suppress(OSError):
            for data in iter(self.inbox.get, b""):
                self.link.sendall(data)
                send(ACK, self.number)
        with contextlib.suppress(OSError):
            self.link.shutdown(socket.SHUT_RDWR)
        for _ in range(WINDOW):
            self.credit.release()


def serve(client: Client, room: threading.Semaphore) -> None:
    downloading = threading.Thread(target=client.download, daemon=True)
    downloading.start()
    client.upload()
    downloading.join()
    client.link.close()
    room.release()


def accept(listener: socket.socket, clients: "dict[int, Client]") -> None:
    room = threading.Semaphore(MAX_CONNECTIONS)
    try:
        for number in itertools.count(1):
            room.acquire()
            link = listener.accept()[0]
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            clients[number] = client = Client(number, link)
            send(OPEN, number)
            threading.Thread(target=serve, args=(client, room), daemon=True).start()
    finally:
        os._exit(1)  # the host starts a new helper


def main(port: int) -> None:
    threading.stack_size(256 << 10)  # stacks count against a limit on memory
    listener = socket.socket()
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    listener.bind(("127.0.0.1", port))
    listener.listen(MAX_CONNECTIONS)
    send(READY, listener.getsockname()[1])
    clients: dict[int, Client] = {}
    threading.Thread(target=accept, args=(listener, clients), daemon=True).start()
    for header in iter(lambda: sys.stdin.buffer.read(HEADER.size), b""):
        kind, number, size = HEADER.unpack(header)
        data = sys.stdin.buffer.read(size)
        if kind == ACK:
            clients[number].credit.release()
        else:  # the host sends one CLOSE for each connection, and nothing after it
            (clients.pop(number) if kind == CLOSE else clients[number]).inbox.put(data)


if __name__ == "__main__":
    try:
        main(int(sys.argv[1]))
    finally:
        os._exit(0)
