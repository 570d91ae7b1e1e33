"""`operation`: turns a planner into a function on arrays that takes microseconds to call."""

from collections.abc import Callable
from typing import Any

from numba_hopper.errors import Invalid
from numba_hopper.ops.specialization import Planner, Specialization
from numba_hopper.runtime.error_context import error_context
from numba_hopper.runtime.guards import GuardedCache
from numba_hopper.runtime.streams import Stream

_MAX_CACHE_ENTRIES = 1024


def operation(name: str) -> Callable[[Planner], Callable[..., Any]]:
    """Make `planner(job, *args)` into a function `(stream, *args)`, which error messages call `name`.

    The planner runs once for each geometry of the arguments, and tells its `Job` what to allocate and
    launch; later calls only fill in addresses. It sees each array as a `View`, and a list or a plain
    tuple as a list. A parameter annotated `View` or `View | None` must be an array. Each type and value
    of any other argument gets its own plan, so such an argument must not be mutated.

    The planner raises `errors.Invalid` to refuse its arguments. It returns whole arrays from the job,
    alone or in a tuple or a list, or None.

    Host arrays are copied to the GPU and back, or run in the simulator if no GPU can run the kernels.
    """

    def decorate(planner: Planner) -> Callable[..., Any]:
        cache = GuardedCache[Specialization](_MAX_CACHE_ENTRIES, include_values=True)
        argument_count = planner.__code__.co_argcount - 1
        latest: Specialization | None = None

        def call(stream: Stream | None, *args: Any) -> Any:
            nonlocal latest
            try:
                previous = latest
                if previous and len(args) == argument_count:
                    # A model repeats its sequence of shapes, so what followed last time is tried first.
                    specialization = previous.successor
                    if matched := specialization.match(args):
                        latest = specialization
                        return specialization.run(matched, stream)
                    for specialization in cache.get_candidates(args):
                        if matched := specialization.match(args):
                            latest = previous.successor = specialization
                            return specialization.run(matched, stream)
                specialization = Specialization(planner, args)
                if not (matched := specialization.match(args)):
                    raise Invalid("an array's shape, type or device changed during the call")
                result = specialization.run(matched, stream)
                if cache.add(args, specialization):
                    latest = specialization
                return result
            except Invalid:
                with error_context(name):
                    raise

        return call

    return decorate
