"""Orders a launch against the streams and the allocators of its arrays."""

from collections.abc import Sequence

from numba_hopper.runtime import retention, streams
from numba_hopper.runtime.arrays import Array, ArrayLibrary
from numba_hopper.runtime.arrays.native import NUMBA
from numba_hopper.runtime.streams import Stream
from numba_hopper.runtime.views import HOST


class StreamOrder:
    """The protocol for launches on GPU arrays like `examples`, whose adapters are `libraries`.

    By default a launch goes on the first array's stream. Any other stream that an array belongs to is
    forked from and joined. With an explicit `stream=`, only a stream that an array itself names is: the
    current stream of torch or CuPy is the caller's to order, as in those libraries.
    """

    def __init__(
        self, libraries: Sequence[ArrayLibrary], examples: Sequence[Array], sizes: Sequence[int], device: int
    ) -> None:
        self._libraries, self._sizes, self._device = libraries, sizes, device
        self._stream_getters = [library.make_stream_getter(device) for library in libraries]
        self._own_stream_indices = [
            index
            for index, library in enumerate(libraries)
            if library.get_own_stream(examples[index]) is not None
        ]
        self.get_default_stream = (
            self._stream_getters[0] if libraries else lambda array: streams.DEFAULT_STREAM
        )
        """A function from the first array to the handle of the default stream."""
        self._indices_by_library = {
            library: [index for index, each in enumerate(libraries) if each is library]
            for library in libraries
        }
        self.is_needed_by_default = device != HOST and bool(
            len(self._indices_by_library) > 1
            or self._own_stream_indices
            or any(library.needs_import for library in libraries)
        )
        """Whether `fork` and `join` can have any effect without an explicit stream."""
        self.is_needed_for_explicit_stream = device != HOST and bool(
            self.is_needed_by_default or (libraries and libraries[0] is not NUMBA)
        )
        """Whether they can have any with one."""

    def fork(self, arrays: Sequence[Array], stream: int, requested: Stream | None) -> set[int]:
        """Make `stream` wait for the arrays' streams, and return those. `requested` is `stream=`."""
        indices = range(len(self._libraries)) if requested is None else self._own_stream_indices
        producers = {self._stream_getters[index](arrays[index]) for index in indices}
        producers.discard(stream)
        if not producers or streams.is_capturing(stream):  # a graph cannot depend on work outside it
            return set()
        for producer in producers:
            streams.add_dependency(producer, stream, self._device)
        return producers

    def join(
        self, arrays: Sequence[Array], stream: int, requested: Stream | None, producers: set[int]
    ) -> None:
        """Make the streams from `fork` wait for the launch, and keep the arrays' memory from being reused."""
        device = self._device
        for producer in producers:
            streams.add_dependency(stream, producer, device)
        for library, indices in self._indices_by_library.items():
            group = [arrays[index] for index in indices]
            if not library.prevent_reuse(group, stream, requested, device) and not streams.is_capturing(
                stream
            ):
                sizes = (self._sizes[index] for index in indices)
                retention.retain_until_complete(zip(group, sizes, strict=True), stream, device)
