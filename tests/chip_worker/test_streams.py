"""Each end of a link against grpcio's public API, so these fail if its private layer changes."""

import threading
from concurrent import futures

import grpc
import pytest

from chip_worker.network import streams
from helpers import eventually
from pod_proto import channels

METHOD, MESSAGES = "/test.Link/Carry", [b"first", bytes(3 << 20), b"last"]


@pytest.fixture
def serve():
    server = grpc.server(futures.ThreadPoolExecutor(2))

    def serve(function):
        methods = {"Carry": grpc.stream_unary_rpc_method_handler(function)}
        server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler("test.Link", methods)]
        )
        port = server.add_insecure_port(f"{channels.LOOPBACK}:0")
        server.start()
        return grpc.insecure_channel(f"{channels.LOOPBACK}:{port}", channels.OPTIONS), server

    yield serve
    server.stop(None)


def test_an_ordinary_server_hears_a_sender_which_outlives_it(serve):
    heard = []

    def carry(messages, context):
        context.send_initial_metadata([("echo", dict(context.invocation_metadata())["word"])])
        for message in messages:
            heard.append(message)

    channel, server = serve(carry)
    sender = streams.Sender(channel, METHOD, (("word", "hello"),))
    assert sender.answer["echo"] == "hello"
    for message in MESSAGES:
        sender.send(message)
    eventually(lambda: heard == MESSAGES)
    server.stop(None).wait()
    for message in MESSAGES:
        sender.send(message)
    sender.wait_for_end()
    channel.close()
    assert streams.Sender(channel, METHOD, ()).answer == {}


def test_closing_the_channel_ends_a_wait_for_an_answer(serve):
    was_called = threading.Event()

    def stay_silent(messages, context):
        was_called.set()
        list(messages)

    channel, _ = serve(stay_silent)
    with futures.ThreadPoolExecutor(1) as thread:
        ended = thread.submit(lambda: streams.Sender(channel, METHOD, ()).wait_for_end())
        assert was_called.wait(10)
        channel.close()
        ended.result(10)


def test_a_receiver_hears_an_ordinary_client_and_outlives_a_bad_message(serve):
    def carry(messages, context):
        lengths = []
        streams.receive(context, lambda message: lengths.append(len(message) + 0 * message[0]))
        return str(lengths).encode()

    call = serve(carry)[0].stream_unary(METHOD)
    assert call(iter([b"first", b"", b"last"]), timeout=10) == b"[5]"
    assert call(iter(MESSAGES), timeout=10) == str([*map(len, MESSAGES)]).encode()


@pytest.mark.parametrize("letter", ["e", "é", "错", "🙂", "%", "\n", "\udc80"], ids=ascii)
def test_a_long_error_arrives_in_any_script(serve, letter):
    message = channels.fit_error(f"The start: {letter * 9000}")
    assert message.startswith("The start: ")
    assert len(message) > 400
    channel, _ = serve(lambda _, context: context.abort(grpc.StatusCode.NOT_FOUND, message))
    for _ in range(10):  # Between 8 and 16 KiB, gRPC drops a header by chance.
        with pytest.raises(grpc.RpcError) as error:
            channel.stream_unary(METHOD)(iter([]), timeout=60)
        assert error.value.details() == message
