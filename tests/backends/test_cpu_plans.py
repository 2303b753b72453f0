"""The choice of a CPU strategy, and of the type that a kernel runs on."""

import random
import statistics

import emulation
import pytest
from hypothesis import given
from hypothesis import strategies as st

LIMIT = 2**31 - 1
GUESS = ("rows", True, False, 2)


def plans():
    return emulation.module("_cpu_plans")


@pytest.mark.parametrize("of_rivals", [1.01, 1.1, 1.3, 2, 2.5])
def test_trying_costs_under_two_percent_when_the_guess_is_right(of_rivals):
    times = plans().contest(lambda *strategy: 1 if strategy == GUESS else of_rivals, 20_000)
    assert times[:3] == [1, 1, 1]
    assert 1 < statistics.mean(times[:200]) < 1.02
    assert 1 < statistics.mean(times[200:]) < 1.01


@pytest.mark.parametrize("of_rivals", [1.4, 1.5, 2])
def test_a_rival_pays_for_slowing_the_next_call(of_rivals):
    used = [GUESS]

    def time_of(*strategy):
        used.append(strategy)
        return of_rivals if strategy != GUESS else 1 if used[-2] == GUESS else 1.4

    times = plans().contest(time_of, 200)
    assert 1 < statistics.mean(times) < 1.02


def test_a_rival_does_not_win_by_slowing_the_next_call():
    used = [GUESS]

    def time_of(*strategy):
        used.append(strategy)
        return 0.99 if strategy != GUESS else 1 if used[-2] == GUESS else 1.3

    plans().contest(time_of, 2000)
    assert used.count(GUESS) > 1900


def test_a_call_that_was_held_up_does_not_make_rivals_look_cheap():
    calls = iter(range(200))
    times = plans().contest(lambda *used: 2 if next(calls) < 3 or used != GUESS else 1, 200)
    assert 1 < sum(times) / (3 * 2 + 197) < 1.02


@pytest.mark.parametrize("seed", range(10))
def test_the_fastest_is_found_through_noise(seed):
    rng, used = random.Random(seed), []

    def time_of(method, is_parallel, streams, reach):
        used.append((method, is_parallel, streams, reach))
        time = 1.3 ** ((method != "blocks") + (not is_parallel) + streams + reach)
        return time * rng.lognormvariate(0, 0.05) * (8 if rng.random() < 0.01 else 1)

    plans().contest(time_of, 2000)
    assert used[1000:].count(("blocks", True, False, 0)) > 950


def test_a_method_that_wins_only_at_another_reach_is_found():
    costs = {GUESS: 1, ("blocks", True, False, 0): 0.7}
    times = plans().contest(lambda *strategy: costs.get(strategy, 1.1), 1000)
    assert statistics.median(times[-100:]) == 0.7


def test_a_slower_reach_does_not_hide_the_one_beyond_it():
    costs = {GUESS: 1, ("rows", True, False, 1): 0.9, ("rows", True, False, 3): 0.7}
    times = plans().contest(lambda *strategy: costs.get(strategy, 1.1), 1000)
    assert statistics.median(times[-100:]) == 0.7


def test_a_method_is_first_tried_at_its_own_reach():
    costs = {GUESS: 1, ("blocks", True, False, 0): 0.7}
    times = plans().contest(lambda *strategy: costs.get(strategy, 1.1), 20, reach_of_blocks=0)
    assert statistics.median(times[-10:]) == 0.7


def test_the_choice_follows_a_machine_that_changes():
    calls = iter(range(10**6))
    times = plans().contest(
        lambda _, is_parallel, *__: 1 + (is_parallel == (next(calls) > 3000)), 9000
    )
    assert [statistics.median(times[at : at + 100]) for at in (2800, 3010, 8800)] == [1, 2, 1]


def test_threads_win_back_a_job_although_they_are_slow_to_wake():
    was_parallel = [True]

    def time_of(_, is_parallel, *__):
        was_parallel.append(is_parallel)
        if not is_parallel:
            return 1
        return 0.6 if len(was_parallel) > 500 and was_parallel[-2] else 20

    times = plans().contest(time_of, 6000)
    assert [statistics.median(times[at : at + 100]) for at in (400, 5900)] == [1, 0.6]


@pytest.mark.parametrize("tables", [1, 5, 26])
@pytest.mark.parametrize("when_shared", [0.6, 0.9, 1.1, 1.4])
def test_short_calls_share_their_work_if_whole_steps_gain(tables, when_shared):
    step = "f" * tables + "s" * tables

    def time_of(call, is_shared):  # sharing always helps the forward pass
        return (0.5 if call == "f" else 2 * when_shared - 0.5) if is_shared else 1

    choices = plans().sharing(step * 5000, time_of)
    by_step = choices[:: len(step)]
    assert choices == [choice for choice in by_step for _ in step]
    assert all(by_step[:600])
    times = [when_shared if is_shared else 1 for is_shared in by_step[1000:]]
    assert statistics.mean(times) < 1.01 * min(when_shared, 1)


def test_an_evaluation_and_another_model_share_their_work_whatever_training_does():
    calls = "fs" * 900 + "f" * 1000 + "sfs" + "gs" * 600
    choices = plans().sharing(calls, lambda _, is_shared: 1 + is_shared)
    assert [choices[at] for at in (1799, 2799, 2801)] == [False, True, False]
    assert all(choices[2803:])


@given(st.integers(0, LIMIT), st.integers(1, LIMIT))
def test_buckets_are_few_and_follow_the_entries(nnz, features):
    buckets = -(-features >> plans().bucket_shift(nnz, features))
    assert 1 <= buckets <= min(max(nnz // 16, 1), 1024)


def test_a_bitmap_is_used_only_if_small_and_well_filled():
    assert plans().ranks_with_bitmap(18, 128)
    assert not plans().ranks_with_bitmap(18, 127)
    assert not plans().ranks_with_bitmap(19, 10**6)


@pytest.mark.parametrize(
    ("choose", "sizes"),
    [
        ("with_real_type", {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}),
        ("with_sum_type", {"float32": 4, "float64": 8}),
        ("with_index_type", {"int32": 4, "int64": 8}),
    ],
)
def test_no_type_is_taken_for_another(choose, sizes):
    choose = getattr(plans(), choose)
    for name, kind in (plans().Type.__members__ | {"unknown": plans().Type(99)}).items():
        if name in sizes:
            assert choose(kind) == sizes[name]
        else:
            with pytest.raises(RuntimeError, match="element type"):
                choose(kind)
