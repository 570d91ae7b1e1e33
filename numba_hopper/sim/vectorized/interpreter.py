"""The control flow of a batch: groups of lanes at one program counter, their divergence and reconvergence.

The group with the lowest program counter runs first, and groups merge where their program counters meet.
"""

import operator
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

from numba_hopper.sim.core.numbers import Bool
from numba_hopper.sim.core.threads import current
from numba_hopper.sim.sanitizer.symbolization import RecordValue
from numba_hopper.sim.vectorized import accesses, calls, values
from numba_hopper.sim.vectorized.accesses import Invocation
from numba_hopper.sim.vectorized.batch import Batch, ConvergenceRequired, Frame, Wait
from numba_hopper.sim.vectorized.frames import UNBOUND, make_frame, merge_frames
from numba_hopper.sim.vectorized.lanes import (
    FallbackRequired,
    Mask,
    TooFewLanes,
    get_lanes,
    pack_mask,
    require,
)
from numba_hopper.sim.vectorized.program import NULL
from numba_hopper.sim.vectorized.values import REFERENCE_TYPES, IncompatibleValues, Mixed, Range
from numba_hopper.sim.vectorized.vectors import SCALAR_TYPES, Vector, apply

_BREAK_EVEN_LANES = 20  # per loop iteration; with fewer, the scalar engine is faster
_INITIAL_BUDGET = 10_000  # the accumulated shortfall of lanes at which the batch falls back
_MAX_BUDGET = 2_000_000
_MAX_IDLE_COUNT = 10_000  # in loop iterations; the scalar engine then checks for an infinite loop

type _Key = tuple[int, ...]  # the program counters of a call stack, outermost first
type _Groups = dict[_Key, list[tuple[Mask, Frame]]]

_STOP = True  # returned by an operation after which the group is no longer running


class _List:
    """The list that CPython builds for `(*a, b)`. It supports no other use."""

    def __init__(self, items: tuple[Any, ...]) -> None:
        self.items = items


class Interpreter:
    """Executes a batch. The method `_do_x` executes the operations named x (see `program`)."""

    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self._ready: _Groups = {}
        self._converging: _Groups = {}  # at an instruction that needs more lanes
        self._budget = _INITIAL_BUDGET

    def run(self, kernel: FunctionType, args: Sequence[Any]) -> None:
        """Run every thread to its exit."""
        batch, ready = self._batch, self._ready
        current.thread = batch.absent_thread
        self._queue(batch.lanes.mask, make_frame(kernel, tuple(args), {}, None))
        while ready or batch.resumed or batch.unblock():
            while batch.resumed:
                frame, mask, result = batch.resumed.pop()
                self._queue_pieces(frame, values.get_pieces(result, mask))
            groups = ready[key := min(ready)]
            mask, frame = groups.pop()
            if not groups:
                del ready[key]
            self._run_group(mask, frame, min(ready, default=None))
        require(not self._converging)

    def _run_group(self, mask: Mask, frame: Frame, limit: _Key | None) -> None:
        """Run a group until it stops, or reaches the program counters `limit` of the next one."""
        batch = self._batch
        batch.lanes, batch.frame = get_lanes(mask, batch.width), frame
        while True:
            operation = frame.operations[frame.pc]
            frame.pc += 1
            if _HANDLERS[operation[0]](self, frame, operation[1]):
                return
            frame = batch.frame
            if limit is not None and (*frame.caller_pcs, frame.pc) >= limit:
                self._queue(mask, frame)
                return

    def _add_group(self, groups: _Groups, mask: Mask, frame: Frame) -> bool:
        """Add a group to `groups`, and return whether it merged with another."""
        candidates = groups.setdefault((*frame.caller_pcs, frame.pc), [])
        for index, (other_mask, other) in enumerate(candidates):
            try:
                merged = merge_frames(other, other_mask, frame, mask, self._batch.width)
            except IncompatibleValues:
                self._budget -= 1
            else:
                candidates[index] = mask | other_mask, merged
                return True
        candidates.append((mask, frame))
        if self._budget < 0:
            raise TooFewLanes
        return False

    def _queue(self, mask: Mask, frame: Frame) -> None:
        self._add_group(self._ready, mask, frame)

    def _queue_pieces(self, frame: Frame, pieces: list[values.Piece]) -> bool:
        """Continue after the current operation, with a group for each piece of its result."""
        for mask, value in pieces:
            copy = frame.copy()
            copy.stack.append(value)
            self._queue(mask, copy)
        return _STOP

    def _finish(self, frame: Frame, result: Any) -> bool | None:
        """Continue after an operation, whose result may divide or block the group, or enter a function."""
        kind, batch = type(result), self._batch
        if kind is Invocation:
            function, args, keywords = result
            if hasattr(function, "specializer"):
                function = calls.specialize(batch, function, args, keywords)
            require(calls.is_kernel_function(function))
            batch.frame = make_frame(function, args, keywords, frame)
            return None
        if kind is Mixed:
            return self._queue_pieces(frame, result.pieces)
        if kind is Wait:
            return _STOP
        if batch.resumed:
            return self._queue_pieces(frame, [(batch.lanes.mask, result)])
        frame.stack.append(result)
        return None

    def _get_true_mask(self, value: Any) -> Mask:
        lanes = self._batch.lanes
        if type(value) is Vector:
            return pack_mask(value if value.dtype == bool else apply(Bool, value, lanes=lanes)) & lanes.mask
        require(not (isinstance(value, RecordValue | Range | _List) or type(value) in REFERENCE_TYPES))
        return lanes.mask if value else 0

    def _jump_if(self, frame: Frame, taken: Mask, target: int) -> bool | None:
        mask = self._batch.lanes.mask
        if taken == mask:
            frame.pc = target
        elif taken:
            copy = frame.copy()
            copy.pc = target
            self._queue(taken, copy)
            self._queue(mask ^ taken, frame)
            return _STOP
        return None

    def _push_constant_bool(self, frame: Frame, true_mask: Mask) -> bool | None:
        """Push a Python `bool`, as the scalar engine has after `not`. A vector would have another type."""
        mask = self._batch.lanes.mask
        if true_mask not in (0, mask):
            return self._queue_pieces(frame, [(true_mask, True), (mask ^ true_mask, False)])
        frame.stack.append(bool(true_mask))
        return None

    def _do_unsupported(self, frame: Frame, argument: None) -> None:
        raise FallbackRequired

    def _do_push(self, frame: Frame, value: Any) -> None:
        frame.stack.append(value)

    def _do_pop(self, frame: Frame, count: int) -> None:
        del frame.stack[-count:]

    def _do_copy(self, frame: Frame, depth: int) -> None:
        frame.stack.append(frame.stack[-depth])

    def _do_swap(self, frame: Frame, depth: int) -> None:
        stack = frame.stack
        stack[-1], stack[-depth] = stack[-depth], stack[-1]

    def _do_load(self, frame: Frame, index: int) -> bool | None:
        value = frame.variables[index]
        if type(value) is Mixed:
            value = values.coalesce(values.get_pieces(value, self._batch.lanes.mask), self._batch.width)
            frame.variables[index] = value
            if type(value) is Mixed:
                require(all(each is not UNBOUND for _, each in value.pieces))
                return self._queue_pieces(frame, value.pieces)
        if value is UNBOUND:
            raise FallbackRequired
        frame.stack.append(value)
        return None

    def _do_store(self, frame: Frame, index: int) -> None:
        frame.variables[index] = frame.stack.pop()

    def _do_global(self, frame: Frame, name: str) -> None:
        names = frame.function.__globals__
        frame.stack.append(names[name] if name in names else frame.function.__builtins__[name])

    def _do_free(self, frame: Frame, index: int) -> None:
        frame.stack.append(frame.function.__closure__[index].cell_contents)

    def _do_attribute(self, frame: Frame, name: str) -> bool | None:
        return self._finish(frame, accesses.get_attribute(self._batch, frame.stack.pop(), name))

    def _do_get_item(self, frame: Frame, argument: None) -> bool | None:
        index = frame.stack.pop()
        return self._finish(frame, accesses.get_item(self._batch, frame.stack.pop(), index))

    def _do_set_item(self, frame: Frame, argument: None) -> bool | None:
        value, owner, index = _pop_items(frame, 3)
        return self._finish(frame, accesses.set_item(self._batch, owner, index, value))

    def _do_unary(self, frame: Frame, function: Any) -> None:
        value = frame.stack[-1]
        require(type(value) is Vector or type(value) in SCALAR_TYPES)
        frame.stack[-1] = apply(function, value, lanes=self._batch.lanes)

    def _do_binary(self, frame: Frame, function: Any) -> None:
        stack = frame.stack
        right = stack.pop()
        stack[-1] = accesses.apply_operator(self._batch, function, stack[-1], right)

    def _do_test(self, frame: Frame, negates: bool) -> bool | None:
        true_mask = self._get_true_mask(frame.stack.pop())
        return self._push_constant_bool(frame, true_mask ^ self._batch.lanes.mask if negates else true_mask)

    def _do_is(self, frame: Frame, negates: int) -> None:
        left, right = _pop_items(frame, 2)
        require(left is None or right is None or (isinstance(left, type) and isinstance(right, type)))
        frame.stack.append((left is right) != negates)

    def _do_contains(self, frame: Frame, negates: int) -> bool | None:
        value, items = _pop_items(frame, 2)
        require(isinstance(items, tuple))
        found = 0
        for item in items:
            require(item is not value or type(item) in (int, bool, str) or isinstance(item, type))
            found |= self._get_true_mask(accesses.apply_operator(self._batch, operator.eq, value, item))
        return self._push_constant_bool(frame, found ^ self._batch.lanes.mask if negates else found)

    def _do_tuple(self, frame: Frame, count: int) -> None:
        frame.stack.append(_pop_items(frame, count))

    def _do_slice(self, frame: Frame, count: int) -> None:
        frame.stack.append(slice(*_pop_items(frame, count)))

    def _do_list(self, frame: Frame, count: int) -> None:
        frame.stack.append(_List(_pop_items(frame, count)))

    def _do_extend(self, frame: Frame, argument: None) -> None:
        target, items = _pop_items(frame, 2)
        require(isinstance(items, tuple))
        frame.stack.append(_List((*target.items, *items)))

    def _do_list_to_tuple(self, frame: Frame, argument: None) -> None:
        frame.stack[-1] = frame.stack[-1].items

    def _do_unpack(self, frame: Frame, count: int) -> None:
        items = frame.stack.pop()
        if not isinstance(items, tuple):
            items = accesses.unpack_array(self._batch, items)
        require(len(items) == count)
        frame.stack += reversed(items)

    def _do_jump(self, frame: Frame, argument: tuple[int]) -> None:
        (frame.pc,) = argument

    def _do_branch(self, frame: Frame, argument: tuple[int, bool]) -> bool | None:
        target, jumps_if = argument
        true_mask = self._get_true_mask(frame.stack.pop())
        return self._jump_if(frame, true_mask if jumps_if else true_mask ^ self._batch.lanes.mask, target)

    def _do_loop(self, frame: Frame, argument: tuple[int, bool]) -> None:
        frame.pc, may_be_infinite = argument
        batch = self._batch
        batch.idle_count += 1
        self._budget = min(self._budget + batch.lanes.count - _BREAK_EVEN_LANES, _MAX_BUDGET)
        if self._budget < 0:
            raise TooFewLanes
        require(not (may_be_infinite and batch.idle_count > _MAX_IDLE_COUNT))

    def _do_iterate(self, frame: Frame, placeholder_count: int) -> None:
        """An iterator is a `Range`, or a tuple of the remaining items. Python 3.15 pushes an index too."""
        require(isinstance(frame.stack[-1], Range | tuple))
        frame.stack += [NULL] * placeholder_count

    def _do_next(self, frame: Frame, argument: tuple[int]) -> bool | None:
        stack, lanes = frame.stack, self._batch.lanes
        position = -2 if stack[-1] is NULL else -1
        iterator = stack[position]
        if type(iterator) is not Range:
            stack[position] = iterator[1:]
            stack.append(iterator[0] if iterator else None)
            return self._jump_if(frame, 0 if iterator else lanes.mask, argument[0])
        number_type, start, stop, step = iterator.number_type, iterator.start, iterator.stop, iterator.step
        if type(step) is int:
            has_next = start < stop if step > 0 else start > stop
        else:
            has_next = (step > 0) & (start < stop) | (step < 0) & (start > stop)
        stack[position] = Range(number_type, start + step, stop, step)
        stack.append(apply(number_type, start, lanes=lanes))
        return self._jump_if(frame, lanes.mask ^ self._get_true_mask(has_next), argument[0])

    def _do_call(self, frame: Frame, argument: tuple[int, bool]) -> bool | None:
        count, has_keywords = argument
        operands = _pop_items(frame, 2 + count + has_keywords)
        if not has_keywords:
            return self._call(frame, operands, operands[2:], {})
        split = -1 - len(operands[-1])
        keywords = dict(zip(operands[-1], operands[split:-1], strict=True))
        return self._call(frame, operands, operands[2:split], keywords)

    def _do_call_unpacked(self, frame: Frame, has_keywords: bool) -> bool | None:
        operands = _pop_items(frame, 3 + has_keywords)
        require(isinstance(operands[2], tuple) and (not has_keywords or operands[3] is NULL))
        return self._call(frame, operands, tuple(operands[2]), {})

    def _call(
        self, frame: Frame, operands: tuple[Any, ...], args: tuple[Any, ...], keywords: dict[str, Any]
    ) -> bool | None:
        require(operands[0] is NULL or operands[1] is NULL)
        try:
            result = calls.call_function(self._batch, operands[operands[0] is NULL], args, keywords)
        except ConvergenceRequired as converged:
            frame.stack += operands
            frame.pc -= 1
            return self._wait_for_convergence(frame, converged.mask)
        return self._finish(frame, result)

    def _wait_for_convergence(self, frame: Frame, converged: Mask) -> bool:
        """Repeat the current call: at once in the `converged` lanes, and in the others when more arrive."""
        if converged:
            self._queue(converged, frame.copy())
        if self._add_group(self._converging, self._batch.lanes.mask ^ converged, frame):
            for mask, waiting in self._converging.pop((*frame.caller_pcs, frame.pc)):
                self._queue(mask, waiting)
        return _STOP

    def _do_return(self, frame: Frame, argument: None) -> bool | None:
        if frame.caller is None:
            require(frame.stack[-1] is None)
            self._batch.exit_lanes()
            return _STOP
        code = frame.function.__code__
        if id(code) in self._batch.launch.non_inlined_code_ids and "array" in code.co_names:
            require(not values.has_shared_reference(frame.stack[-1]))  # its callers may alias
        caller = self._batch.frame = frame.caller.copy()
        caller.stack.append(frame.stack[-1])
        return None


def _pop_items(frame: Frame, count: int) -> tuple[Any, ...]:
    split = len(frame.stack) - count
    items = tuple(frame.stack[split:])
    del frame.stack[split:]
    return items


_HANDLERS: dict[str, Callable[[Interpreter, Frame, Any], bool | None]] = {
    name.removeprefix("_do_"): method for name, method in vars(Interpreter).items() if name.startswith("_do_")
}
