"""Every call in every state: in the table alone, and on a real accumulator."""

import contextlib
import typing

import pytest
from problems import Line

import accum
from accum.lifecycle import TABLE, Call, Lifecycle, State

# Written from docs/reference.md: what a user may call where.
BETWEEN = "micro_step flush paused discard state_dict load_state_dict"
ALLOWED = {
    "idle": f"{BETWEEN} close clear take_over",
    "open": BETWEEN,
    "first": "backward paused discard state_dict clear take_over",
    "later": "backward paused discard state_dict",
    "passing": "discard",
    "counted": "paused discard state_dict",
    "spent": "paused discard state_dict clear take_over",
    "broken": "discard load_state_dict",
    "reporting": "paused state_dict clear take_over",
    "paused": "paused state_dict clear",
    "closed": "state_dict close step clear take_over",
}
CALLS = f"{BETWEEN} backward close step clear take_over".split()


@pytest.mark.parametrize("state", typing.get_args(State))
def test_a_call_leads_where_the_table_says_or_changes_nothing(state):
    for call in typing.get_args(Call):
        lifecycle = Lifecycle()
        lifecycle.state = state
        if call in TABLE[state]:
            lifecycle.go(call)
        else:
            with pytest.raises(accum.UsageError, match=r"\(\)"):
                lifecycle.go(call)
        assert lifecycle.state == TABLE[state].get(call, state)


def test_every_state_is_reached_and_can_be_left():
    def reach(state):
        found = {state}
        for _ in TABLE:
            found |= {after for before in found for after in TABLE[before].values()}
        return found

    assert reach("idle") == set(typing.get_args(State))
    assert all("closed" in reach(state) for state in TABLE if state != "paused")  # which resume() leaves


def visit(kit, state, action):
    """Call `action(line, step)` while an accumulator is in `state`."""
    line = Line(kit, acc_freq=3, on_update=lambda _: action(line, step))
    step = line.acc.micro_step()
    if state in ("open", "later", "paused"):
        line.push(1)
    with contextlib.ExitStack() as stack:
        if state in ("first", "later", "passing", "counted", "spent", "broken"):
            stack.enter_context(step)
        if state in ("counted", "spent"):
            step.backward(line.loss(1))
        if state in ("passing", "broken"):
            with pytest.raises(Exception, match="division by zero"):
                step.backward(kit.failing(line.loss(1)))
        last = {
            "spent": line.acc.discard,
            "broken": stack.close,
            "closed": line.acc.close,
            "paused": lambda: stack.enter_context(line.acc.paused()),
        }
        last.get(state, int)()
        line.push(1, last=True) if state == "reporting" else action(line, step)


@pytest.mark.parametrize("state", ALLOWED)
def test_an_accumulator_accepts_just_the_documented_calls(kit, state):
    saved, accepted = Line(kit).acc.state_dict(), set()

    def enter(context):
        with context:
            pass

    for call in CALLS:

        def action(line, step, call=call):
            acc, before = line.acc, (line.acc.counters, line.position)
            loss = line.loss(1)
            attempt = {
                "micro_step": lambda: enter(acc.micro_step()),
                "paused": lambda: enter(acc.paused()),
                "backward": lambda: step.backward(loss),
                "flush": lambda: setattr(acc, "_on_update", None) or acc.flush(),
                "load_state_dict": lambda: acc.load_state_dict(saved),
                "step": line.optimizer.step,
                "clear": lambda: kit.clear(line.optimizer),
                "take_over": lambda: accum.Accumulator(line.model, line.optimizer),
            }.get(call) or getattr(acc, call)
            try:
                attempt()
                accepted.add(call)
            except accum.UsageError:
                assert (acc.counters, line.position) == before, call

        visit(kit, state, action)
    assert accepted == set(ALLOWED[state].split())
