"""The rule of `repeats` for a stream: its text is one passage, over and over."""

from __future__ import annotations

LONGEST_PASSAGE = 2000
SHORTEST_CHANT = 2 * LONGEST_PASSAGE
# A longer chunk is read in pieces, so that a chant cannot begin and end unseen inside it.
_PIECE = 500
# More is kept than is needed, because `str.find` takes linear time only in a text several times as long as its word.
_KEPT = 4 * LONGEST_PASSAGE


class Chant:
    """Follows one stream. It keeps only the end of the text, so each chunk takes a bounded time."""

    def __init__(self, repeats: int) -> None:
        self._times = 3 * repeats
        self._backwards = ""
        """The end of the text, the newest character first."""
        self._period = self._length = 0
        """The length of the passage that the text ends by repeating, if any, and for how long it has done so."""

    def hears(self, text: str) -> bool:
        """Add a chunk, and return whether the stream has now been chanting for too long."""
        return any(self._hears_piece(text[at : at + _PIECE]) for at in range(0, len(text), _PIECE))

    def _hears_piece(self, piece: str) -> bool:
        text = self._backwards = piece[::-1] + self._backwards[:_KEPT]
        if len(text) < SHORTEST_CHANT:
            return False
        # If the text repeats a passage, the first place where its start comes again gives the shortest one.
        period = text.find(text[:LONGEST_PASSAGE], 1)
        if not (0 < period <= LONGEST_PASSAGE and text.startswith(text[period:SHORTEST_CHANT])):
            self._period = 0
            return False
        if period == self._period:
            self._length += len(piece)
        else:
            self._period, self._length = period, SHORTEST_CHANT
            while self._length < len(text) and text[self._length] == text[self._length - period]:
                self._length += 1
        return self._length >= self._times * period
