"""What a stranger on the path can do to a test's own connections."""

import contextlib
import itertools
import socket
import threading

from live_runs import inside

_ALL_PROTOCOLS = 3


@contextlib.contextmanager
def captured(namespace):
    """Gives a list that gets every frame on that namespace's interfaces."""
    frames = []
    is_over = threading.Event()
    tap = inside(namespace, lambda: socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(_ALL_PROTOCOLS)))
    tap.settimeout(0.1)

    def read():
        while not is_over.is_set():
            with contextlib.suppress(TimeoutError):
                frames.append(tap.recv(1 << 17))

    thread = threading.Thread(target=read)
    thread.start()
    try:
        yield frames
    finally:
        is_over.set()
        thread.join()
        tap.close()


def alter_bytes(address, target, every, log):
    """Passes connections on for ever. In each it flips one byte after `every` so many, and notes that in `log`."""

    def pump(source, sink):
        passed = 0
        with contextlib.suppress(OSError):
            while data := bytearray(source.recv(1 << 16)):
                if passed <= every < passed + len(data):
                    data[every - passed] ^= 1
                    with log.open("a") as file:
                        print("altered", file=file)
                passed += len(data)
                sink.sendall(data)
        for end in (source, sink):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    with socket.create_server(address) as listener:
        log.touch()
        while True:
            for ends in itertools.permutations([listener.accept()[0], socket.create_connection(target)]):
                threading.Thread(target=pump, args=ends, daemon=True).start()
