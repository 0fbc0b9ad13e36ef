"""Makes a link deliver each message once and in order, however often its connection is reset.

Messages are numbered, and the sender keeps each until it has a receipt for it. After a reset it
sends those again, and the reader skips any that it has had. Receipts ride on the messages that go
the other way, so a busy link needs none of its own.
"""

import collections
import secrets
import struct
from typing import NamedTuple

# A message's number, whether it asks for a receipt, and a receipt for the opposite direction.
ENVELOPE = struct.Struct("<qqqq")

_UNNUMBERED = 0  # An envelope with nothing in it, which is not worth sending again.
_MOST_UNASKED_BYTES = 2 << 20  # Where data goes one way only, this bounds what is kept.


class Receipt(NamedTuple):
    link: int  # So that one from before a chip was replaced counts for nothing.
    messages: int


NO_RECEIPT = Receipt(0, 0)


class Outbound:
    """The sender's account. Only `confirm` may be called from another thread."""

    def __init__(self) -> None:
        self.link = secrets.randbits(62) + 1
        self._kept: collections.deque[bytes] = collections.deque()
        self._sent = self._confirmed = self._unasked_bytes = 0

    def confirm(self, receipt: Receipt) -> None:
        if receipt.link == self.link:
            self._confirmed = max(self._confirmed, receipt.messages)

    def unconfirmed(self) -> collections.deque[bytes]:
        while len(self._kept) > self._sent - self._confirmed:
            self._kept.popleft()
        return self._kept

    def seal(self, parts: list[memoryview | bytes], receipt: Receipt, *, asks: bool) -> bytes:
        """The next message. It `asks` for a receipt at once."""
        if not parts:
            return ENVELOPE.pack(_UNNUMBERED, asks, *receipt)
        if self._unasked_bytes >= _MOST_UNASKED_BYTES:
            asks, self._unasked_bytes = True, 0
        message = b"".join([ENVELOPE.pack(self._sent + 1, asks, *receipt), *parts])
        self.unconfirmed().append(message)
        self._sent += 1
        self._unasked_bytes += len(message)
        return message


class Inbound:
    """The reader's account, over all of one link's connections."""

    def __init__(self, link: int) -> None:
        self.link = link
        self._received = 0

    @property
    def receipt(self) -> Receipt:
        return Receipt(self.link, self._received)

    def open(self, message: bytes) -> tuple[memoryview, bool, Receipt]:
        """Its content, which is empty for a repeat; whether it asks for a receipt; and its own."""
        number, asks, *receipt = ENVELOPE.unpack_from(message)
        start = ENVELOPE.size if number > self._received else len(message)
        self._received = max(self._received, number)
        return memoryview(message)[start:], bool(asks), Receipt(*receipt)
