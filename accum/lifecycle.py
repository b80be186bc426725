"""Which call is legal in which state. Pure Python, no tensors."""

from __future__ import annotations

from typing import Literal

from .errors import UsageError

State = Literal[
    "idle",  # between blocks, with no window
    "open",  # between blocks, in a window
    "first",  # in the block that opens a window, before its backward()
    "later",  # in any other block, before its backward()
    "passing",  # in backward(), or still in the block after it failed
    "counted",  # in a block, after its backward()
    "spent",  # the same, once the window has been discarded
    "broken",  # between blocks, after a backward() failed
    "pooling",  # at a boundary, up to the optimizer: in on_gradients too
    "stepping",  # accum is stepping the optimizers and schedulers
    "reporting",  # in on_update
    "paused",
    "closed",
]
# The user's calls, then the engine's own events. "step", "clear" and "schedule" are calls on an optimizer
# or a scheduler.
Call = Literal[
    "micro_step", "backward", "flush", "paused", "discard", "state_dict", "load_state_dict", "close",
    "step", "clear", "schedule", "take_over",
    "leave", "count", "undo", "restore", "pool", "apply", "report", "finish",
]  # fmt: skip

# The state that each legal call leads to.
TABLE: dict[State, dict[Call, State]] = {
    "idle": {"micro_step": "first", "flush": "idle", "paused": "paused", "discard": "idle",
             "state_dict": "idle", "load_state_dict": "idle", "close": "closed", "clear": "idle",
             "take_over": "closed", "restore": "open", "pool": "pooling"},
    "open": {"micro_step": "later", "flush": "open", "paused": "paused", "discard": "idle",
             "state_dict": "open", "load_state_dict": "idle", "pool": "pooling"},
    "first": {"backward": "passing", "paused": "paused", "discard": "first", "state_dict": "first",
              "clear": "first", "take_over": "closed", "leave": "idle"},
    "later": {"backward": "passing", "paused": "paused", "discard": "first", "state_dict": "later",
              "leave": "open"},
    "passing": {"discard": "spent", "count": "counted", "undo": "later", "leave": "broken"},
    "counted": {"paused": "paused", "discard": "spent", "state_dict": "counted", "leave": "open"},
    "spent": {"paused": "paused", "discard": "spent", "state_dict": "spent", "clear": "spent",
              "take_over": "closed", "leave": "idle"},
    "broken": {"discard": "idle", "load_state_dict": "idle"},
    "pooling": {"paused": "paused", "apply": "stepping", "finish": "idle"},
    "stepping": {"paused": "paused", "state_dict": "stepping", "step": "stepping", "clear": "stepping",
                 "schedule": "stepping", "report": "reporting", "finish": "idle"},
    "reporting": {"paused": "paused", "state_dict": "reporting", "clear": "reporting",
                  "take_over": "closed", "finish": "idle"},
    "paused": {"paused": "paused", "state_dict": "paused", "clear": "paused"},
    "closed": {"state_dict": "closed", "close": "closed", "step": "closed", "clear": "closed",
               "schedule": "closed", "take_over": "closed", "leave": "closed", "finish": "closed"},
}  # fmt: skip

_IN_BLOCK = "{} cannot run inside a micro_step() block. Leave that block first."
_IN_UPDATE = "{} cannot run during an update, as from on_update or on_gradients. Call it from the loop."
_BROKEN = (
    "{} cannot go on: a backward pass failed or was disturbed, so the window's gradient is incomplete. "
    "Call acc.discard() first."
)
ONCE = (
    "backward() runs at most once, inside its own `with acc.micro_step()` block and outside paused(). "
    "Add the losses up, or pass them as terms: step.backward(terms, weight=weights), with two mappings."
)
# Why a call is refused: the first of these that has an entry.
_UNUSABLE: dict[State, str] = {
    "passing": _BROKEN,
    "broken": _BROKEN,
    "closed": "{} on an Accumulator that was closed or taken over. Build a new one.",
}
_BY_CALL: dict[Call, str] = {
    "backward": ONCE,
    "step": "{} was called while an Accumulator owns the update, which would apply it twice. Remove that "
    "call (a wrapper or scaler.step() may be making it), or call acc.close().",
    "schedule": "{} was called, but the Accumulator advances this scheduler once an update, so the schedule "
    "would run twice as fast. Remove that call, or leave `scheduler` out of the Accumulator.",
    "clear": "{} would wipe the open window. accum clears after each update, so remove the call; for "
    "validation use `with acc.paused():`, and to drop the window acc.discard().",
}
_BY_STATE: dict[State, str] = {
    "open": "{} would lose the open window. Call flush() or discard() first.",
    "paused": "{} cannot run under this accumulator's paused(). Leave that block first.",
    "pooling": _IN_UPDATE,
    "stepping": _IN_UPDATE,
    "reporting": _IN_UPDATE,
}


class Lifecycle:
    """One accumulator's state. A call that is refused changes nothing."""

    def __init__(self) -> None:
        self.state: State = "idle"
        self._beneath: list[State] = []  # one for each paused() that is open

    def check(self, call: Call, spelled: str | None = None) -> State:
        """The state that `call` leads to. `spelled` is the call as the user wrote it."""
        after = TABLE[self.state].get(call)
        if after is None:
            why = _UNUSABLE.get(self.state) or _BY_CALL.get(call) or _BY_STATE.get(self.state, _IN_BLOCK)
            raise UsageError(why.format(spelled or f"{call}()"))
        return after

    def allows(self, call: Call) -> bool:
        return call in TABLE[self.state]

    @property
    def broken(self) -> bool:
        return self.state in ("passing", "broken")

    def go(self, call: Call) -> None:
        self.state = TABLE[self.state].get(call) or self.check(call)

    def pause(self) -> None:
        after = self.check("paused")
        self._beneath.append(self.state)
        self.state = after

    def resume(self) -> None:
        self.state = self._beneath.pop()

    @property
    def may_be_taken_over(self) -> bool:
        return "take_over" in TABLE[(*self._beneath, self.state)[0]]

    def end(self) -> None:
        """Closed, also beneath any paused()."""
        self.state = "closed"
        self._beneath = [self.state for _ in self._beneath]
