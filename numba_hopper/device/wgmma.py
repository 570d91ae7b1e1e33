"""Hopper's warpgroup MMA (WGMMA) on tiles and accumulators. All 128 threads of a warpgroup make each call."""

from collections.abc import Callable

import numpy as np
from numba import cuda

from numba_hopper import ptx
from numba_hopper.device import operands, warps
from numba_hopper.device.conversions import convert
from numba_hopper.device.factors import Factor, PerColumn, PerRow, get_product, load_or_zero
from numba_hopper.device.operands import descriptor
from numba_hopper.device.smem import Tile
from numba_hopper.errors import Invalid
from numba_hopper.isa.kinds import format_alternatives
from numba_hopper.isa.scalars import DType, bf16, e4m3, e5m2, f16, f32, s8, s32, u8
from numba_hopper.isa.value_types import Array, Integer, Number, Pointer, ScalarType, UInt32
from numba_hopper.lang import Const, Record, compile_time, device_function, registers, static_assert, unroll
from numba_hopper.layout import fragments
from numba_hopper.layout.descriptors import MMA_K_BYTES
from numba_hopper.layout.tiles import TileLayout
from numba_hopper.ptx.wgmma import INTEGER_N_VALUES, WGMMA_N_VALUES

__all__ = ["Accumulator", "Fragment", "accumulator", "descriptor", "fragment", "mma", "wait"]

ROWS = 64
_FRAGMENT_TYPES = (f16, bf16, e4m3, e5m2, s8, u8)

_get_row = device_function(fragments.get_accumulator_row)
_get_column = device_function(fragments.get_accumulator_column)
_get_operand_row = device_function(fragments.get_operand_row)
_get_operand_column = device_function(fragments.get_operand_column)


def _check_tile_shape(shape: tuple[int, int], tile: TileLayout) -> None:
    if tile.shape != shape:
        raise Invalid(
            f"the matrix is {shape}, but the tile is {tile.shape}; partition the larger one with .part()"
        )


@compile_time
def _supports_ldmatrix(shape: tuple[int, int], dtype: DType, tile: TileLayout) -> bool:
    """Return whether `ldmatrix` and `stmatrix` can move a fragment. They transpose only 16-bit elements."""
    _check_tile_shape(shape, tile)
    if tile.dtype != dtype:
        raise Invalid(f"the tile holds {tile.dtype}, but must hold the fragment's type, {dtype}")
    return tile.pitch % 16 == 0 and (dtype.itemsize == 2 or not tile.transposed)


@compile_time
def _supports_stmatrix(shape: tuple[int, int], tile: TileLayout) -> bool:
    _check_tile_shape(shape, tile)
    is_aligned = shape[1] % 16 == 0 and tile.pitch % 16 == 0
    return tile.dtype.name in ("float16", "bfloat16") and is_aligned


@device_function
def _get_ldmatrix_address(tile: Tile, first_column: int) -> Pointer:
    """Return this lane's `ldmatrix` or `stmatrix` address in its warp's 16 rows of 32 bytes."""
    thread = warps.thread()
    row = (thread >> 5 & 3) * 16 + (thread & 8)
    column = first_column + (thread >> 4 & 1) * (16 // tile.dtype.itemsize)
    if tile.layout.transposed:
        return tile.pointer(row, column + (thread & 7))
    return tile.pointer(row + (thread & 7), column)


class Fragment(Record):
    """A 64-row matrix in a warpgroup's registers: the `a` operand of a register-sourced `mma`.

    Each thread holds `len(fragment)` elements. `fragment[i]` reads or writes the element at
    `fragment.row(i)`, `fragment.column(i)`, converting as `nh.store_vector` does. `i` must be a constant or
    come from `unroll`. Each 32-bit register holds consecutive elements of a row.
    """

    words: Pointer
    shape: Const[tuple[int, int]]
    dtype: Const[ScalarType]

    @property
    def _per_word(self) -> int:
        return 4 // self.dtype.itemsize

    def __len__(self) -> int:
        return self.shape[1] // 2

    def __getitem__(self, i: int) -> Number:
        return self.words.view(self.dtype)[i]

    def __setitem__(self, i: int, value: Number) -> None:
        self.words.view(self.dtype)[i] = convert(value, self.dtype)
        if (i + 1) % self._per_word == 0:  # pack the register here, and not between the MMAs
            self.words[i // self._per_word] = ptx.fence_operand(self.words[i // self._per_word])

    def row(self, i: int) -> Integer:
        """Return the row of this thread's element `i`."""
        return _get_operand_row(warps.thread() & 127, i // self._per_word)

    def column(self, i: int) -> Integer:
        """Return the column of this thread's element `i`."""
        return _get_operand_column(warps.lane(), i // self._per_word) * self._per_word + i % self._per_word

    def load(self, source: "Tile | Accumulator") -> None:
        """Fill the fragment from a tile of its shape and dtype, or by converting an `Accumulator`."""
        if not isinstance(source, Tile):
            static_assert(source.shape == self.shape, "the accumulator must have the fragment's shape")
            for i in unroll(len(self) // self._per_word):
                self.words[i] = ptx.fence_operand(source._pack_operand_word(i, self.dtype))
        elif _supports_ldmatrix(self.shape, self.dtype, source.layout):
            for i in unroll(0, len(self) // self._per_word, 4):
                address = _get_ldmatrix_address(source, 2 * self._per_word * i)
                words = ptx.ldmatrix(address, 4, trans=source.layout.transposed)
                self.words[i], self.words[i + 1], self.words[i + 2], self.words[i + 3] = words
        else:
            for i in unroll(len(self)):
                self[i] = source[self.row(i), self.column(i)]

    def store(self, tile: Tile) -> None:
        """Write the fragment to a tile of its shape and dtype."""
        if _supports_ldmatrix(self.shape, self.dtype, tile.layout):
            for i in unroll(0, len(self) // self._per_word, 4):
                words = self.words[i], self.words[i + 1], self.words[i + 2], self.words[i + 3]
                address = _get_ldmatrix_address(tile, 2 * self._per_word * i)
                ptx.stmatrix(address, words, trans=tile.layout.transposed)
        else:
            for i in unroll(len(self)):
                tile[self.row(i), self.column(i)] = self[i]


@compile_time
def _count_fragment_words(shape: tuple[int, int], dtype: DType) -> int:
    if dtype not in _FRAGMENT_TYPES:
        raise Invalid(f"dtype is {dtype}, but a fragment holds {format_alternatives(_FRAGMENT_TYPES)}")
    unit = MMA_K_BYTES // dtype.itemsize
    if shape[0] != ROWS or shape[1] % unit:
        raise Invalid(f"shape is {shape}, but a fragment has {ROWS} rows and a multiple of {unit} columns")
    return shape[1] * dtype.itemsize // 8


@device_function
def fragment(shape: Const[tuple[int, int]], dtype: Const[ScalarType]) -> Fragment:
    """Create an uninitialized `Fragment` of f16, bf16, fp8, `int8` or `uint8`. It can be reloaded.

    It has 64 rows of a multiple of 32 bytes.
    """
    return Fragment(ptx.ptr(registers(_count_fragment_words(shape, dtype), np.uint32)), shape, dtype)


@compile_time
def _check_part(total_columns: int, columns: int) -> None:
    if columns not in WGMMA_N_VALUES or total_columns % columns:
        raise Invalid(f"columns is {columns}, but must be a multiple of 8 that divides {total_columns}")


class Accumulator(Record):
    """A 64-row `float32` or `int32` matrix, distributed over a warpgroup's registers.

    Each thread holds `len(acc)` elements of two rows: an upper one, and a lower one 8 rows below. `acc[i]`
    reads or writes the element at `acc.row(i)`, `acc.column(i)`. `i` must be a constant or come from
    `unroll`; otherwise the accumulator moves to local memory.

    `assign`, `add` and `multiply` are elementwise, in the accumulator's type. Each takes the product of any
    number of factors: accumulators of the same shape, scalars, and the results of `load_per_row` and
    `load_per_column`. Put scalars and row factors last, so that their product is computed once for each row.
    """

    values: Pointer
    columns: Const[int]

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of the whole matrix, a constant."""
        return ROWS, self.columns

    @property
    def dtype(self) -> ScalarType:
        """The element type, a constant."""
        return self.values.dtype

    def __len__(self) -> int:
        return self.columns // 2

    def __getitem__(self, i: int) -> Number:
        return ptx.fence_operand(self.values[i])

    def __setitem__(self, i: int, value: Number) -> None:
        self.values[i] = ptx.fence_operand(np.float32(value) if self.dtype == f32 else convert(value, s32))

    def row(self, i: int) -> Integer:
        """Return the row of this thread's element `i`: its upper row if `i & 2` is 0, else its lower."""
        return _get_row(warps.thread() & 127, i)

    def column(self, i: int) -> Integer:
        """Return the column of this thread's element `i`."""
        return _get_column(warps.lane(), i)

    def fill(self, value: Number) -> None:
        """Set every element to `value`."""
        for i in unroll(len(self)):
            self[i] = value

    def scale_rows(self, upper: Number, lower: Number) -> None:
        """Multiply this thread's elements of its upper row by `upper`, and of its lower by `lower`."""
        for i in unroll(len(self)):
            self[i] *= convert(lower if i & 2 else upper, self.dtype)

    def load_per_row(self, values: Array | Tile, start: Integer = 0) -> PerRow:
        """Return a factor that is `values[start + row]` in each row, or 0 where that is out of bounds.

        `values` is a 1-D array, which may be strided, or a 1-D tile. It is read by this call.
        """
        upper, lower = start + self.row(0), start + self.row(2)
        return PerRow(load_or_zero(values, upper, self.dtype), load_or_zero(values, lower, self.dtype))

    def load_per_column(self, values: Array | Tile, start: Integer = 0) -> PerColumn:
        """As `load_per_row`, for `values[start + column]`. It takes a register for every four columns."""
        loaded = ptx.ptr(registers(self.columns // 4, self.dtype))
        for j in unroll(self.columns // 4):
            loaded[j] = load_or_zero(values, start + self.column(4 * (j >> 1) + (j & 1)), self.dtype)
        return PerColumn(loaded, self.columns)

    def assign(self, *factors: Factor) -> None:
        """Set each element to the product of `factors`."""
        for i in unroll(len(self)):
            self[i] = get_product(factors, i, self.columns, self.dtype)

    def add(self, *factors: Factor) -> None:
        """Add the product of `factors` to each element."""
        for i in unroll(len(self)):
            self[i] += get_product(factors, i, self.columns, self.dtype)

    def multiply(self, *factors: Factor) -> None:
        """Multiply each element by the product of `factors`."""
        for i in unroll(len(self)):
            self[i] *= get_product(factors, i, self.columns, self.dtype)

    def part(self, columns: Const[int], j: int) -> "Accumulator":
        """Partition the matrix into equal column blocks of width `columns`, and return block `j`.

        The result is a view. `j` is a constant, or comes from `unroll`.
        """
        _check_part(self.columns, columns)
        return Accumulator(self.values + j * (columns // 2), columns)

    def reduce_rows(self, combine: Callable[[Number, Number], Number]) -> tuple[Number, Number]:
        """Reduce this thread's upper and lower row over all columns, with the function `combine`."""
        upper, lower = combine(self[0], self[1]), combine(self[2], self[3])
        for i in unroll(4, len(self), 4):
            upper = combine(upper, combine(self[i], self[i + 1]))
            lower = combine(lower, combine(self[i + 2], self[i + 3]))
        for distance in unroll(1, 3):
            upper = combine(upper, cuda.shfl_xor_sync(warps.FULL_MASK, upper, distance))
            lower = combine(lower, cuda.shfl_xor_sync(warps.FULL_MASK, lower, distance))
        return upper, lower

    def to_fragment(self, dtype: Const[ScalarType]) -> Fragment:
        """Convert to a new `Fragment`: the `a` operand of the next `mma`.

        An 8-bit `dtype` saturates, and costs two shuffles for every four elements.
        """
        rounded = fragment(self.shape, dtype)
        rounded.load(self)
        return rounded

    def store(self, tile: Tile) -> None:
        """Convert the matrix and write it to a tile of its shape, with `stmatrix` for 16-bit floats.

        Conversion to an 8-bit type saturates.
        """
        if _supports_stmatrix(self.shape, tile.layout):
            dtype = tile.dtype
            for i in unroll(0, self.columns // 4, 4):
                words = (
                    self._pack_pair(i, dtype),
                    self._pack_pair(i + 1, dtype),
                    self._pack_pair(i + 2, dtype),
                    self._pack_pair(i + 3, dtype),
                )
                ptx.stmatrix(_get_ldmatrix_address(tile, 4 * i), words, trans=tile.layout.transposed)
        else:
            for i in unroll(len(self)):
                tile[self.row(i), self.column(i)] = convert(self[i], tile.dtype)

    def _pack_pair(self, i: int, dtype: Const[ScalarType]) -> UInt32:
        return ptx.cvt((self[2 * i], self[2 * i + 1]), dtype)

    def _pack_operand_word(self, word: int, dtype: Const[ScalarType]) -> UInt32:
        """Return register `word` of this matrix as an A operand of `dtype`."""
        if dtype.itemsize == 2:
            return self._pack_pair(word, dtype)
        # Of 16 columns, lane q of a quad holds 2q, 2q + 1, 2q + 8 and 2q + 9, and needs 4q to 4q + 3.
        i, lane = 8 * (word >> 1) + 2 * (word & 1), warps.lane()
        held = ptx.bitcast(ptx.cvt((self[i], self[i + 1], self[i + 4], self[i + 5]), dtype), np.int32)
        source_lane = np.int32((lane & 28) + 2 * (lane & 1))
        low = cuda.shfl_sync(warps.FULL_MASK, held, source_lane)
        high = cuda.shfl_sync(warps.FULL_MASK, held, np.int32(source_lane + 1))
        return ptx.prmt(low, high, 0x7632 if lane & 2 else 0x5410)

    def _check_columns(self, columns: Const[int]) -> None:
        static_assert(columns == self.columns, "the accumulators must have the same shape")


@compile_time
def _check_accumulator(shape: object, dtype: DType) -> int:
    if not (isinstance(shape, tuple) and len(shape) == 2 and shape[0] == ROWS and shape[1] in WGMMA_N_VALUES):
        raise Invalid(
            f"shape is {shape}, but an accumulator has {ROWS} rows and a multiple of 8 columns up to 256; "
            "use several for a larger matrix"
        )
    if dtype not in (f32, s32):
        raise Invalid(f"dtype is {dtype}, but an accumulator holds float32 or int32")
    if dtype == s32 and shape[1] not in INTEGER_N_VALUES:
        raise Invalid(f"shape is {shape}, but an int32 accumulator has 8, 24 or a multiple of 16 columns")
    return int(shape[1])


@device_function
def accumulator(shape: Const[tuple[int, int]], dtype: Const[ScalarType] = np.float32) -> Accumulator:
    """Create a zeroed `Accumulator` of 64 rows and a multiple of 8 columns, up to 256.

    `dtype` is `float32`, or `int32` for 8-bit integer operands, with 8, 24 or a multiple of 16 columns.
    """
    columns = _check_accumulator(shape, dtype)
    acc = Accumulator(ptx.ptr(registers(columns // 2, dtype)), columns)
    acc.fill(0)
    return acc


@device_function
def mma(acc: Accumulator, a: Tile | Fragment, b: Tile, accumulate: bool = True) -> None:
    """Start `acc += a @ b`, or `acc = a @ b` if `accumulate` is false, and commit it as one group.

    Until `wait` has observed its completion, only another `mma` may access `acc`, and nothing may write `a`
    or `b`.

    Both operands are f16, bf16, fp8, or `float32`, which is multiplied as tf32; or, for an `int32`
    accumulator, `int8` or `uint8`. Their types match, except that the two fp8 or the two integer types may be
    mixed. K is a multiple of 32 bytes. A 16-bit tile may be K-major or MN-major, so either may be a `.T`. The
    other types must be K-major, so `b` is the `.T` of an N x K tile.

    Args:
        acc: The 64 x N accumulator.
        a: A swizzled 64 x K tile, or a `Fragment`.
        b: A swizzled K x N tile.
        accumulate: Whether to add to `acc`. It need not be a constant.
    """
    steps = operands.count_k_steps(acc.shape, a.shape, b.shape, a.dtype, b.dtype)
    b_strides = operands.get_descriptor_strides("b", b.layout)
    ptx.wgmma_fence()
    for k in unroll(steps):
        if isinstance(a, Fragment):
            a_operand, trans_a = (
                (a.words[4 * k], a.words[4 * k + 1], a.words[4 * k + 2], a.words[4 * k + 3]),
                False,
            )
        else:
            a_operand, trans_a = (
                descriptor(a, "a", k),
                operands.get_descriptor_strides("a", a.layout).transposed,
            )
        b_operand, scale_d = descriptor(b, "b", k), (k != 0) | bool(accumulate)
        ptx.wgmma_mma_async(
            acc.values,
            a_operand,
            b_operand,
            scale_d,
            n=acc.columns,
            atype=a.dtype,
            btype=b.dtype,
            trans_a=trans_a,
            trans_b=b_strides.transposed,
        )
    ptx.wgmma_commit_group()


@device_function
def wait(pending: Const[int] = 0) -> None:
    """Wait until all but the last `pending` of this warpgroup's `mma` calls have completed."""
    ptx.wgmma_wait_group(pending)
