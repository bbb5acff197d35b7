"""Each of libc's transfers, on pages that are away. It prints the names of those that it tried."""

import ctypes
import faulthandler
import os
import signal
import socket
import subprocess
import threading

import numpy as np

BYTES = 5_000_000
WANT = np.random.default_rng(0).bytes(BYTES)
libc = ctypes.CDLL(None, use_errno=True)
libc.fopen.restype = ctypes.c_void_p


def away(content=b"\1" * BYTES):
    array = np.frombuffer(content, np.uint8).copy()
    filler = [np.ones(1 << 19) for _ in range(16)]
    sum(each.sum() for each in filler * 2)
    return array


def pointer(array):
    return ctypes.c_void_p(array.ctypes.data)


def halves(array):
    return [array[:7], array[7:7], array[7:]]


def files():
    file = os.open("file", os.O_RDWR | os.O_CREAT)
    writes = [
        lambda a: os.write(file, a),
        lambda a: os.pwrite(file, a, 0),
        lambda a: os.writev(file, halves(a)),
        lambda a: os.pwritev(file, halves(a), 0),
    ]
    reads = [
        lambda a: libc.read(file, pointer(a), BYTES),
        lambda a: libc.pread(file, pointer(a), BYTES, 0),
        lambda a: os.readv(file, halves(a)),
        lambda a: os.preadv(file, halves(a), 0),
        lambda a: libc["__read_chk"](file, pointer(a), BYTES, BYTES),
    ]
    for write in writes:
        os.ftruncate(file, os.lseek(file, 0, os.SEEK_SET))
        assert write(away(WANT)) == BYTES
        assert os.pread(file, BYTES + 1, 0) == WANT
    for read in reads:
        os.lseek(file, 0, os.SEEK_SET)
        assert read(array := away()) == BYTES
        assert array.tobytes() == WANT
    assert os.preadv(file, [away()], BYTES - 3) == 3


def streams():
    stream = ctypes.c_void_p(libc.fopen(b"stream", b"w+"))
    source, target = away(WANT), away()
    assert libc.fwrite(pointer(source), 8, BYTES // 8, stream) == BYTES // 8
    libc.rewind(stream)
    assert libc.fread(pointer(target), 1000, BYTES // 1000, stream) == BYTES // 1000
    assert target.tobytes() == WANT
    assert libc.fputs(pointer(text := away(b"x" * BYTES + b"\0")), stream) > 0
    assert libc.ftell(stream) == BYTES + len(text) - 1


def sockets():
    ours, theirs = socket.socketpair()
    pairs = [
        (ours.send, lambda a: theirs.recv_into(a, BYTES, socket.MSG_WAITALL)),
        (
            lambda a: ours.sendmsg(halves(a)),
            lambda a: theirs.recvmsg_into(halves(a), 0, socket.MSG_WAITALL)[0],
        ),
    ]
    for send, receive in pairs:
        source, target = away(WANT), away()
        sender = threading.Thread(target=send, args=(source,))
        sender.start()
        assert receive(target) == BYTES
        assert target.tobytes() == WANT
        sender.join()


def datagrams():
    ours, theirs = (socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) for _ in range(2))
    ours.bind("ours"), theirs.bind("theirs")
    assert ours.sendto(away(WANT)[:1000], "theirs") == 1000
    assert theirs.recvfrom_into(target := away()) == (1000, "ours")
    assert target[:1001].tobytes() == WANT[:1000] + b"\1"


def skipped_bytes_of_a_stream_are_not_stored():
    with socket.create_server(("127.0.0.1", 0)) as server:
        ours, theirs = socket.create_connection(server.getsockname()), server.accept()[0]
    ours.sendall(b"abcd")
    assert theirs.recv_into(target := away(), 4, socket.MSG_TRUNC | socket.MSG_WAITALL) == 4
    assert (target == 1).all()


def a_pipe_gives_what_it_has():
    reader, writer = os.pipe()
    os.write(writer, b"abc")
    assert os.readv(reader, [away()]) == 3


def random_bytes():
    first, second = away(), away()
    assert libc.getrandom(pointer(first), BYTES, 0) == BYTES
    assert len(set(first[-10000:])) == 256
    assert libc.getentropy(pointer(second), 256) == 0


def blocked_signals():
    def work():
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        results.append(away(WANT).tobytes())

    results, thread = [], threading.Thread(target=work)
    thread.start(), thread.join()
    assert results == [WANT]


def other_handlers():
    faulthandler.enable()
    assert away(WANT).tobytes() == WANT
    faulthandler.disable()
    signal.signal(signal.SIGSEGV, signal.SIG_DFL)
    libc.signal(signal.SIGSEGV, None)
    assert subprocess.run(["cat"], input=away(WANT).data, capture_output=True).stdout == WANT


for each in [
    files,
    streams,
    sockets,
    datagrams,
    skipped_bytes_of_a_stream_are_not_stored,
    a_pipe_gives_what_it_has,
    random_bytes,
    blocked_signals,
    other_handlers,
]:
    each()
    print(each.__name__)
