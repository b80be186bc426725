"""One loss over the outputs of many pieces, with one piece's graph alive at a time.

A piece needs only its share: the loss's gradient with respect to its own outputs. Two passes always give
that, the first for the outputs and the second for the graphs. But if the loss is a sum over rows, the share
does not depend on the other pieces, so it can be had at once, with zeros in their place. Whether that held
is checked against the true shares afterwards.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, Protocol

from ..backends.base import Backend, Scalar, Tensor
from ..errors import says_out_of_memory
from .outputs import Form, Outputs, guess_rows, in_proportion, sizes_of

Shares = dict[str, Outputs]
"""For each term. An output that the term does not depend on is left out."""
_LONGEST_WAIT = 256
_NO_SUM = "the loss is no sum or mean over the rows of the outputs"
_NO_ROWS = "the rows of an output follow no size that the pieces show, so they are not known in advance"


class DescribedPieces(list[Any]):
    """Pieces of which the caller knows more than they show.

    `why_twice` is given if they need each other's outputs, so that one pass is not tried. `rows` gives the
    rows that an output has in each piece, which then need not be guessed.
    """

    def __init__(
        self, pieces: Sequence[Any], why_twice: str = "", rows: Callable[[Hashable], list[int]] | None = None
    ) -> None:
        super().__init__(pieces)
        self.why_twice, self.rows = why_twice, rows


class Sink(Protocol):
    """Takes the gradients of the terms in `names`."""

    names: list[str]

    def seed(self, name: str, loss: Tensor) -> Tensor: ...
    def backward(self, name: str, roots: list[Tensor], seeds: list[Tensor], keep_graph: bool) -> None: ...
    def undo(self) -> None: ...


@dataclass
class Experience:
    """How one pass has fared with a loss function. It decides speed alone, so it is not saved."""

    failures: int = 0
    wait: int = 0
    measures: dict[Hashable, Hashable] = field(default_factory=dict)  # what each output's rows follow

    def should_try(self) -> bool:
        self.wait -= 1
        return self.wait < 0

    def note(self, held: bool) -> None:
        self.failures = 0 if held else min(self.failures + 1, _LONGEST_WAIT)
        self.wait = min(4**self.failures // 4 - 1, _LONGEST_WAIT)


class PiecedBatch:
    """One call of `backward_pieces`. `loss` returns its terms by name."""

    def __init__(
        self,
        backend: Backend,
        forward: Callable[[Any], Any],
        pieces: Sequence[Any],
        loss: Callable[[Any], dict[str, Tensor]],
    ) -> None:
        self._backend, self._replay = backend, backend.replay
        self._forward, self._loss = forward, loss
        self._pieces = pieces if isinstance(pieces, DescribedPieces) else DescribedPieces(pieces)
        self._form = Form(backend.scalars.is_tensor)
        self._randoms: list[Callable[[], None]] = []  # the generators, as each piece found them
        self._edges: dict[Hashable, list[int]] = {}  # where each piece's rows begin, in each output
        self._last: Outputs = {}  # those of the latest piece, while their graph is unused
        self._rows_fit = True
        self.why_twice = ""
        """Set if the pieces ran twice, for a reason that later batches will have too."""

    def _outputs(self, piece: Any) -> Outputs:
        return self._form.take_apart(self._forward(piece))

    def _moment(self) -> Callable[[], object]:
        """What takes the random generators and the running statistics back to now."""
        random, buffers = self._replay.random_state(), self._replay.buffer_state()
        return lambda: (random(), buffers())

    def _shares(self, sink: Sink, terms: dict[str, Tensor], leaves: Outputs) -> Shares:
        keys = [key for key, leaf in leaves.items() if self._backend.gradients.trainable(leaf)]
        shares: Shares = {}
        for name in sink.names if keys else ():
            found = self._replay.derivatives(
                terms[name], sink.seed(name, terms[name]), [leaves[k] for k in keys]
            )
            shares[name] = {key: share for key, share in zip(keys, found, strict=True) if share is not None}
        return shares

    def _push(self, sink: Sink, outputs: Outputs, shares: Shares) -> None:
        trainable = self._backend.gradients.trainable
        passes = [
            (name, keys) for name in shares if (keys := [k for k in shares[name] if trainable(outputs[k])])
        ]
        for name, keys in passes:
            seeds = [shares[name][key] for key in keys]
            sink.backward(name, [outputs[key] for key in keys], seeds, name != passes[-1][0])

    def _push_own(self, sink: Sink, terms: dict[str, Tensor]) -> None:
        """Through the loss itself: to its own parameters, and to the pieces if it holds their graph."""
        for name in sink.names:
            sink.backward(name, [terms[name]], [sink.seed(name, terms[name])], name != sink.names[-1])

    def _guess(self, sink: Sink, own: Outputs, index: int, rows: dict[Hashable, list[int]]) -> Shares | None:
        """A piece's shares with zeros for the other pieces, or None if the loss cannot take that."""
        if any(leaf.shape[0] != rows[key][index] or not rows[key][index] for key, leaf in own.items()):
            self._rows_fit = False
            return None
        pad, back = self._replay.pad, self._moment()
        try:
            padded = {k: pad(own[k], sum(rows[k][:index]), sum(rows[k][index + 1 :])) for k in own}
            return self._shares(sink, self._loss(self._form.put_together(padded)), own)
        except Exception as error:  # if the stand-ins were not the cause, the true outputs raise it again
            if says_out_of_memory(error):
                raise
            return None
        finally:
            back()

    def _differences(self, guessed: list[Shares], true: Shares) -> list[Scalar]:
        replay = self._replay
        if any(shares[name].keys() != true[name].keys() for shares in guessed for name in true):
            return [1.0]
        return [
            replay.differs(replay.join([shares[name][key] for shares in guessed]), share)
            for name in true
            for key, share in true[name].items()
        ]

    def run(self, sink: Sink, experience: Experience, drops: bool) -> tuple[dict[str, Tensor], bool]:
        """The terms, and whether their gradients are in `sink`: not if it `drops` one that is not finite."""
        if len(self._pieces) == 1:
            terms = self._loss(self._form.put_together(self._outputs(self._pieces[0])))
            if kept := self._read([], sink, terms, drops)[1]:
                self._push_own(sink, terms)
            return terms, kept
        known = self._pieces.why_twice
        start, tried = self._moment(), bool(sink.names) and not known and experience.should_try()
        joined, guessed = self._first_pass(sink, experience, tried)
        terms = self._loss(self._form.put_together(joined))
        true = self._shares(sink, terms, joined)
        differences = self._differences(guessed, true) if len(guessed) == len(self._pieces) else [1.0]
        held, kept = self._read(differences, sink, terms, drops)
        if tried and kept:
            experience.note(held)
        if guessed and not (held and kept):
            sink.undo()
        if kept and sink.names:
            self._push_own(sink, terms)
            if not held:
                # The first wrong guess at the rows may only have taught which size they follow.
                lasting = tried and (self._rows_fit or experience.failures > 1)
                self.why_twice = known or (_NO_SUM if self._rows_fit else _NO_ROWS) * lasting
                self._second_pass(sink, true, start)
        return terms, kept

    def _first_pass(self, sink: Sink, experience: Experience, trying: bool) -> tuple[Outputs, list[Shares]]:
        """The joined outputs, and the shares that were guessed and back-propagated while that worked."""
        replay, measures, learnt = self._replay, sizes_of(self._pieces), experience.measures
        parts: list[Outputs] = []
        guessed: list[Shares] = []
        for index, piece in enumerate(self._pieces):
            self._last = {}
            self._randoms.append(replay.random_state())
            self._last = self._outputs(piece)
            parts.append({key: replay.detach(output) for key, output in self._last.items()})
            if trying and not index and self._pieces.rows:
                rows = {key: self._pieces.rows(key) for key in parts[0]}
            elif trying and not index:
                rows = {key: guess_rows(measures, t.shape[0], learnt.get(key)) for key, t in parts[0].items()}
            guess = self._guess(sink, parts[-1], index, rows) if trying else None
            trying = guess is not None
            if guess is not None:
                guessed.append(guess)
                self._push(sink, self._last, guess)
                self._last = {}
        for key in parts[0]:
            found = [part[key].shape[0] for part in parts]
            self._edges[key] = [0, *accumulate(found)]
            fitting = [name for name, sizes in measures.items() if in_proportion(sizes, found[0]) == found]
            if learnt.get(key) not in fitting:
                learnt[key] = next(iter(fitting), None)
        return {key: replay.join([part[key] for part in parts]) for key in parts[0]}, guessed

    def _second_pass(self, sink: Sink, true: Shares, start: Callable[[], object]) -> None:
        def shares_of(index: int) -> Shares:
            spans = {
                k: (at[index], at[index + 1]) for k, at in self._edges.items() if at[index] < at[index + 1]
            }
            return {
                name: {
                    key: self._replay.rows(share, *spans[key])
                    for key, share in shares.items()
                    if key in spans
                }
                for name, shares in true.items()
            }

        count, end = len(self._pieces), self._moment()
        if self._last:
            count -= 1
            self._push(sink, self._last, shares_of(count))
            self._last = {}
        start()
        for index, piece in enumerate(self._pieces[:count]):
            self._randoms[index]()
            self._push(sink, self._outputs(piece), shares_of(index))
        end()

    def _read(
        self, differences: Sequence[Scalar], sink: Sink, terms: dict[str, Tensor], drops: bool
    ) -> tuple[bool, bool]:
        """Whether there is no difference, and whether to keep the batch. This is its one read."""
        losses = [self._backend.scalars.of(terms[name]) for name in sink.names if drops]
        values = self._backend.read([*differences, *losses])
        return not any(values[: len(differences)]), all(map(math.isfinite, values[len(differences) :]))
