"""The rule of `repeats` for a stream: its text is one passage, over and over."""

from __future__ import annotations

LONGEST_PASSAGE = 2000
SHORTEST_CHANT = 2 * LONGEST_PASSAGE
# A longer chunk is read in pieces, so that a chant cannot begin and end unseen inside it.
_PIECE = 500


class Chant:
    """Follows one stream. It keeps only the end of the text, so each chunk takes a bounded time."""

    def __init__(self, repeats: int) -> None:
        self._times = 3 * repeats
        self._tail = ""
        self._period = self._length = 0
        """The length of the passage that the text ends by repeating, if any, and for how long it has done so."""

    def hears(self, text: str) -> bool:
        """Add a chunk, and return whether the stream has now been chanting for too long."""
        return any(self._hears_piece(text[at : at + _PIECE]) for at in range(0, len(text), _PIECE))

    def _hears_piece(self, piece: str) -> bool:
        tail = self._tail = self._tail[-SHORTEST_CHANT:] + piece
        if len(tail) < SHORTEST_CHANT:
            return False
        # If the window repeats a passage, the first place where its first half comes again gives the shortest one.
        window = tail[-SHORTEST_CHANT:]
        period = window.find(window[:LONGEST_PASSAGE], 1)
        if period < 0 or not window.startswith(window[period:]):
            self._period = 0
            return False
        if period == self._period:
            self._length += len(piece)
        else:
            self._period, self._length = period, SHORTEST_CHANT
            while self._length < len(tail) and tail[-self._length - 1] == tail[-self._length - 1 + period]:
                self._length += 1
        return self._length >= self._times * period
