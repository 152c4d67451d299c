"""The race's clock, on which the README's comparison with other libraries rests."""

from itertools import count
from types import SimpleNamespace

import pytest

from benchmarks.race import entrants, heat


def test_start_up_counts_nested_spans_once_and_none_while_evaluating():
    stopwatch = heat.Stopwatch()
    for span in ((1, 2), (4, 5), (3, 7)):
        stopwatch.add_start_up(*span)
    with stopwatch.evaluating():
        stopwatch.add_start_up(8, 20)
    assert stopwatch.start_up == 5


@pytest.mark.parametrize(("cut_off", "seconds"), [(30, 10), (11, 10), (9, None)])
def test_a_task_is_solved_at_the_first_of_three_good_evaluations_in_a_row(cut_off, seconds, monkeypatch):
    """Each 250 steps take 2 seconds, and each evaluation takes 100."""
    now, returns = SimpleNamespace(seconds=0), iter([0, 500, 500, 0, 500, 500, 500])

    def evaluate(*_):
        now.seconds += 100
        return next(returns)

    def train(go_on):
        for steps in count(250, 250):
            now.seconds += 2
            if not go_on(steps):
                return

    scripted = entrants.Entrant(lambda *_: SimpleNamespace(train=train, make_env=lambda: None), None)
    monkeypatch.setitem(entrants.ENTRANTS, "scripted", scripted)
    monkeypatch.setattr(heat, "time", SimpleNamespace(time=lambda: now.seconds))
    monkeypatch.setattr(heat, "_mean_return", evaluate)
    assert heat.run("scripted", "CartPole-v1", {}, 0, cut_off)["seconds"] == seconds
