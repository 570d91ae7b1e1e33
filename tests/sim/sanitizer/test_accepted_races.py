"""Accepting known races, by line and by kind."""

import itertools
import random

import numpy as np
import pytest
from numba import cuda

import numba_hopper as nh
from numba_hopper import ptx
from numba_hopper.errors import DataRace, LaunchError


def zeros(*shape):
    return np.zeros(shape, np.int32)


@cuda.jit
def store_index(out):
    out[0] = cuda.grid(1)


def get_reported_race(kernel, configuration, *args, **options):
    try:
        nh.simulate(kernel, **options)[configuration](*args)
    except DataRace as race:
        return race
    return None


def test_a_race_is_accepted_by_its_kind_or_its_line():
    race = get_reported_race(store_index, (2, 64), zeros(1))
    assert race.kind == "write-write"
    number = race.line.number
    for rule in (race.kind, f"{race.line.file}:{number}", f"sanitizer/test_accepted_races.py:{number}"):
        assert not get_reported_race(store_index, (2, 64), zeros(1), accept_races=rule)
    for rule in ("read-write", f"{race.line.file}:{number + 1}", f"accepted_races.py:{number}"):
        assert get_reported_race(store_index, (2, 64), zeros(1), accept_races=[rule])


def test_the_context_manager_applies_to_the_launches_inside_it():
    launch = nh.simulate(store_index)[1, 2]
    with nh.accept_races("write-write"), nh.accept_races("read-write"):
        launch(zeros(1))
    with pytest.raises(DataRace):
        launch(zeros(1))


@pytest.mark.parametrize("rule", ["write", "kernels.py", "kernels.py:x", 12, None])
def test_an_invalid_rule_is_rejected(rule):
    with pytest.raises(LaunchError, match=r"file\.py:line"):
        nh.simulate(store_index, accept_races=rule)
    with pytest.raises(LaunchError, match="write-write"), nh.accept_races(rule):
        pass


@cuda.jit(device=True)
def peek(flag):
    return flag[0]  # nh: accept-race


def test_a_comment_accepts_only_the_races_of_its_line(assert_raises_for_all_seeds, assert_output):
    @cuda.jit
    def kernel(out, flag, has_other_read):
        if cuda.grid(1) == 0:
            total = flag[0] if has_other_read else 0
            out[0] = 1 + 0 * (total + peek(flag))
        elif cuda.grid(1) == 1:
            flag[0] = 1

    for configuration in ((1, 32), (2, 1)):
        assert_output(kernel, configuration, zeros(1), zeros(1), False, expected=1)
        assert_raises_for_all_seeds(
            DataRace, kernel, configuration, zeros(1), zeros(1), True, source_lines=("has_other_read else",)
        )


READ, WRITE, ATOMIC, CTA_ATOMIC, ACCEPTED_READ, ACCEPTED_WRITE, NOTHING = range(7)


@cuda.jit
def execute_program(cell, program, sink):
    i = cuda.grid(1)
    for phase in range(program.shape[1]):
        for step in range(program.shape[2]):
            action, value = program[i, phase, step], 1 + 100 * i + 10 * phase + step
            if action == READ:
                sink[i] = cell[0]
            elif action == WRITE:
                cell[0] = value
            elif action == ATOMIC:
                cuda.atomic.add(cell, 0, 1000)
            elif action == CTA_ATOMIC:
                ptx.red("add", cell, 1000, scope="cta")
            elif action == ACCEPTED_READ:
                sink[i] = cell[0]  # nh: accept-race
            elif action == ACCEPTED_WRITE:
                cell[0] = value  # nh: accept-race
        cuda.syncthreads()


def find_race_kinds(program):
    """Compare every pair of accesses, for blocks of two threads."""
    kinds = set()
    for first, second in itertools.combinations(np.argwhere(program < ACCEPTED_READ).tolist(), 2):
        is_same_block = first[0] // 2 == second[0] // 2
        if first[0] == second[0] or (is_same_block and first[1] != second[1]):
            continue
        actions = {int(program[*first]), int(program[*second])}
        if actions <= {ATOMIC, CTA_ATOMIC}:
            kinds |= {"atomic-scope"} if CTA_ATOMIC in actions and not is_same_block else set()
        elif actions & {ATOMIC, CTA_ATOMIC}:
            kinds.add("mixed-atomic")
        elif WRITE in actions:
            kinds.add("read-write" if READ in actions else "write-write")
    return kinds


def test_exactly_the_races_that_are_not_accepted_are_reported():
    generator = random.Random(0)
    for seed in range(150):
        program = np.full((2 * generator.randint(1, 3), 2, 2), NOTHING, np.int32)
        for index in generator.sample(range(program.size), generator.randint(2, 7)):
            program.flat[index] = generator.randrange(NOTHING)
        kinds = find_race_kinds(program)
        reported = {generator.choice(sorted(kinds))} if kinds and seed % 3 else set()
        args = zeros(1), program, zeros(len(program))
        race = get_reported_race(
            execute_program, (len(program) // 2, 2), *args, seed=seed, accept_races=kinds - reported
        )
        assert ({race.kind} if race else set()) == reported, (seed, program, race)


def test_the_context_manager_applies_to_redirected_launches():
    with nh.simulate_all():

        @cuda.jit
        def kernel(out):
            out[0] = cuda.grid(1)

        with nh.accept_races("write-write"):
            kernel[1, 2](zeros(1))
        with pytest.raises(DataRace):
            kernel[1, 2](zeros(1))
