"""A gRPC call on a bare HTTP/2 connection, to see what a client library hides."""

import socket
import struct

import h2.connection
import h2.events


def first_headers(port, method, payload):
    """The first HEADERS frame of the response. A refusal before headers has its status there."""
    connection = h2.connection.H2Connection()
    connection.initiate_connection()
    request = {":method": "POST", ":scheme": "http", ":path": method, ":authority": "test"}
    request |= {"content-type": "application/grpc", "te": "trailers"}
    connection.send_headers(1, list(request.items()))
    connection.send_data(1, struct.pack(">BI", 0, len(payload)) + payload, end_stream=True)
    with socket.create_connection(("127.0.0.1", port), timeout=10) as wire:
        while True:
            wire.sendall(connection.data_to_send())
            received = wire.recv(1 << 16)
            assert received, "the server closed the connection"
            for event in connection.receive_data(received):
                if isinstance(event, h2.events.ResponseReceived):
                    return {name.decode(): value.decode() for name, value in event.headers}
