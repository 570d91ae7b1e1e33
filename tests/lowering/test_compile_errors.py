"""Compile-time errors. Each error is short, and points at the line marked `# here`."""

import numpy as np
import pytest
from numba import cuda

import numba_hopper as nh
from numba_hopper import cluster, pipeline, ptx, smem, tma, unroll, warps, wgmma
from numba_hopper.errors import CompileError

pytestmark = pytest.mark.compiler

HALF = np.zeros((256, 256), np.float16)
ARGS = (
    np.zeros(64, np.float32),
    nh.TensorMap(HALF, (64, 64), 128),
    nh.TensorMap(HALF[:, :250], (64, 64), 128),
)
CASES = {}


def expect_error(message, **options):
    def register(function):
        CASES[function.__name__] = function, message, options
        return function

    return register


@nh.device_function
def barrier():
    return cuda.shared.array(1, np.uint64)


@expect_error("count is 0, but must be from 1 to 1048575")
def no_arrivals(x, tiles, ragged):
    ptx.mbarrier_init(barrier(), 0)  # here


@expect_error("nbytes is 1048576")
def too_many_bytes(x, tiles, ragged):
    ptx.mbarrier_expect_tx(barrier(), 2**20)  # here


@expect_error("bar is in a remote block's shared memory, but must be in this block's")
def wait_on_remote_barrier(x, tiles, ragged):
    ptx.mbarrier_wait_parity(ptx.mapa(barrier(), 1), 0)  # here


@expect_error("bar is in a remote block's shared memory")
def wait_on_remote_array(x, tiles, ragged):
    ptx.mbarrier_wait_parity(cluster.map(barrier(), 1)[0:], 0)  # here


@expect_error("bar is in global memory")
def barrier_in_global_memory(x, tiles, ragged):
    ptx.mbarrier_init(x, 1)  # here


@expect_error("bar holds float32, but must hold uint64")
def barrier_of_the_wrong_type(x, tiles, ragged):
    ptx.mbarrier_init(cuda.shared.array(2, np.float32), 1)  # here


@expect_error(r"write ptx.ptr\(array, i\), not array\[i\]")
def element_for_address(x, tiles, ragged):
    ptx.mbarrier_init(barrier()[0], 1)  # here


@expect_error("count is float32, but must be an integer")
def float_for_integer(x, tiles, ragged):
    ptx.mbarrier_init(barrier(), x[0])  # here


@expect_error("scope is 'gpu', but must be None, 'cta' or 'cluster'")
def bad_qualifier(x, tiles, ragged):
    ptx.mbarrier_arrive(barrier(), scope="gpu")  # here


@expect_error(r"unexpected keyword argument 'order'; the parameters are \(bar, count=1")
def unknown_keyword(x, tiles, ragged):
    ptx.mbarrier_arrive(barrier(), order="relaxed")  # here


@expect_error("dst and bar must be in the same block")
def data_and_barrier_in_different_blocks(x, tiles, ragged):
    ptx.st_async(ptx.mapa(barrier(), 1), 1, barrier())  # here


@expect_error("need a cluster of two blocks or more")
def st_async_without_a_cluster(x, tiles, ragged):
    cluster.dims(1)
    ptx.st_async(barrier(), 1, barrier())  # here


@expect_error("must be in a remote block's shared memory; ptx.mapa")
def red_async_to_local_memory(x, tiles, ragged):
    ptx.red_async("add", barrier(), 1, barrier())  # here


@expect_error("id is 18, but must be from 0 to 15")
def barrier_id(x, tiles, ragged):
    ptx.bar_sync(18, 128)  # here


@expect_error("n is a run-time int64, but must be a constant")
def loop_variable_as_immediate(x, tiles, ragged):
    n = 0
    while x[n] > 0:
        ptx.cp_async_bulk_wait_group(n)  # here
        n += 1


@expect_error("cannot be unrolled")
def run_time_unroll(x, tiles, ragged):
    for i in unroll(x.size):  # here
        x[i] = 0


@expect_error("nbytes is 100, but must be a multiple of 16")
def odd_bulk_size(x, tiles, ragged):
    ptx.cp_async_bulk_s2g(x, cuda.shared.array(64, np.float32), 100)  # here


@expect_error("moves 512 bytes, but src has only 256")
def bulk_overrun(x, tiles, ragged):
    ptx.cp_async_bulk_s2g(x, cuda.shared.array(64, np.float32), 512)  # here


@expect_error("allocate it with alignment=1024")
def underaligned_swizzled_buffer(x, tiles, ragged):
    buffer = cuda.shared.array((64, 64), np.float16, alignment=128)
    ptx.cp_async_bulk_tensor_g2s(buffer, tiles, (0, 0), barrier())  # here


@expect_error("starts at column 130 of float16.*such as 128")
def misaligned_box_coordinate(x, tiles, ragged):
    tma.load(smem.tile((64, 64), np.float16, 128), tiles, (cuda.blockIdx.x, 130), pipeline.barrier())  # here


@expect_error("does not know its array's size")
def shape_of_a_map(x, tiles, ragged):
    x[0] = tiles.shape[0]  # here


@expect_error("in a remote block's shared memory, but must be in this block's")
def mma_on_remote_tile(x, tiles, ragged):
    tile = smem.tile((64, 64), np.float16, 128)
    wgmma.mma(wgmma.accumulator((64, 64)), cluster.map(tile, 1), tile)  # here


@expect_error("would overwrite what follows")
def store_with_unpadded_rows(x, tiles, ragged):
    tma.store(ragged, (0, 0), smem.tile((64, 64), np.float16, 128))  # here


@expect_error("the tile has swizzle=64, but the tensor map has swizzle=128")
def mismatched_swizzles(x, tiles, ragged):
    tma.load(smem.tile((64, 64), np.float16, 64), tiles, (0, 0), pipeline.barrier())  # here


@expect_error("create it with blocks=")
def multicast_that_counts_one_block(x, tiles, ragged):
    cluster.dims(2)
    pipe = pipeline.create(2, consumers=128)
    tma.load(smem.tile((128, 64), np.float16, 128), tiles, (0, 0), pipe, multicast=True)  # here


@expect_error("requires clusters of 2 blocks, but they have 4")
def pipeline_for_another_cluster(x, tiles, ragged):
    cluster.dims(4)
    pipeline.create(2, consumers=128, blocks=2)  # here


@expect_error(r"\(64, 64\) @ \(32, 64\) does not give")
def mismatched_mma_shapes(x, tiles, ragged):
    a, b = smem.tile((64, 64), np.float16, 128), smem.tile((32, 64), np.float16, 128)
    wgmma.mma(wgmma.accumulator((64, 32)), a, b)  # here


@expect_error("has no swizzle")
def unswizzled_operand(x, tiles, ragged):
    a = smem.tile((64, 64), np.float16)
    wgmma.mma(wgmma.accumulator((64, 64)), a, a)  # here


@expect_error("d has 8 elements, but n=32 takes 16")
def short_accumulator(x, tiles, ragged):
    ptx.wgmma_mma_async(cuda.local.array(8, np.float32), 0, 0, n=32, atype=np.float16)  # here


@expect_error("takes 2 indices, not 1")
def missing_index(x, tiles, ragged):
    x[0] = smem.tile((8, 8), np.float32)[3]  # here


@expect_error("an index is float32, but must be an integer")
def float_index(x, tiles, ragged):
    x[0] = smem.tile((8, 8), np.float32)[3, x[1]]  # here


@expect_error("tile is float32 in global memory, but must be a Tile")
def array_for_tile(x, tiles, ragged):
    tma.load(x, tiles, (0, 0), pipeline.barrier())  # here


@expect_error("cannot take these arguments: .* into is uint64")
def raw_barrier_for_pipeline(x, tiles, ragged):
    tma.load(smem.tile((64, 64), np.float16, 128), tiles, (0, 0), barrier())  # here


@expect_error("a Tile cannot change")
def changing_a_record(x, tiles, ragged):
    smem.tile(8, np.float32).column_offset = 4  # here


@expect_error("takes 512 bytes, but the memory it reuses has only 256")
def reused_tile_too_small(x, tiles, ragged):
    smem.tile(128, np.float32, at=smem.tile(64, np.float32))  # here


@expect_error("allocates 262144 bytes of shared memory")  # here
def too_much_shared_memory(x, tiles, ragged):
    first, second = smem.tile(32768, np.float32), smem.tile(32768, np.float32)
    first[cuda.threadIdx.x], second[cuda.threadIdx.x] = x[0], x[1]
    x[2] = first[cuda.blockIdx.x] + second[cuda.blockIdx.x]


@expect_error("n is 100, but must be a multiple of 8 from 24 to 256, such as 96")
def register_count(x, tiles, ragged):
    ptx.setmaxnreg_dec(100)  # here


@expect_error(r"24 \+ 240 \+ 240 \+ 240 = 744 .* 4 x 128 = 512", launch_bounds=(512, 1))
def register_requests_exceed_the_block(x, tiles, ragged):
    if warps.warpgroup_index() == 0:
        ptx.setmaxnreg_dec(24)
    else:
        ptx.setmaxnreg_inc(240)  # here


@expect_error(r"168 \+ 168 \+ 232", launch_bounds=(384, 1))
def increase_with_no_decrease(x, tiles, ragged):
    if x[0] > 0 and cuda.threadIdx.x // 128 == 2:
        ptx.setmaxnreg_inc(232)  # here


@expect_error("only some warps of warpgroup 0", launch_bounds=(384, 1))
def setmaxnreg_in_one_warp(x, tiles, ragged):
    if cuda.threadIdx.x < 32:
        ptx.setmaxnreg_dec(40)  # here


@expect_error("needs sm_90a, but the target is sm_100a", arch="sm_100a")
def instruction_of_another_gpu(x, tiles, ragged):
    wgmma.wait()  # here


@expect_error("needs sm_90 or later, but the target is sm_80", arch="sm_80")
def gpu_without_clusters(x, tiles, ragged):
    cluster.dims(2)  # here


@cuda.jit(device=True)
def declare_cluster():
    cluster.dims(2)  # here


@expect_error("would be lost in a plain device function")
def lost_declaration(x, tiles, ragged):
    declare_cluster()


@cuda.jit(device=True)
def allocate_tile():
    return smem.tile(8, np.float32)  # here


@expect_error("would get the same shared memory")
def aliased_tile(x, tiles, ragged):
    allocate_tile()[0] = allocate_tile()[1]


@cuda.jit(device=True)
def allocate_array():
    return ptx.ptr(cuda.shared.array(1, np.uint64))


@expect_error("allocate_array allocates shared memory and is called 2 times")  # here
def aliased_array(x, tiles, ragged):
    ptx.mbarrier_init(allocate_array(), 1)
    ptx.mbarrier_init(allocate_array(), 2)


@nh.device_function
def check_stages(stages):
    nh.static_assert(stages > 1, "use two stages or more")  # here


@expect_error("use two stages or more")
def failed_assertion(x, tiles, ragged):
    check_stages(1)


@nh.device_function
def recurse(n):
    return recurse(n - 1) if n else 0  # here


@expect_error("calls itself")
def recursion(x, tiles, ragged):
    recurse(x.size)


@expect_error("cluster.rank is a function, but is used as a value; call it")
def comparing_a_function(x, tiles, ragged):
    if cluster.rank == 0:  # here
        x[0] = 1


@nh.device_function
def elect_thread(x):
    if ptx.elect_sync:  # here
        x[0] = 1


@expect_error("ptx.elect_sync is a function")
def function_as_a_condition_in_a_helper(x, tiles, ragged):
    elect_thread(x)


@expect_error("is a function")
def storing_a_numba_function(x, tiles, ragged):
    x[0] = cuda.activemask  # here


@expect_error(r"add \.x, \.y or \.z")
def comparing_three_indices(x, tiles, ragged):
    if cuda.threadIdx == 0:  # here
        x[0] = 1


@expect_error(r"add \.x, \.y or \.z")
def indexing_with_three_indices(x, tiles, ragged):
    x[cuda.threadIdx] = 1  # here


THREADS = 128


@expect_error(r"wrap arithmetic on constants in nh\.const")
def arithmetic_in_an_array_shape(x, tiles, ragged):
    cuda.shared.array(THREADS // 32, np.int32)  # here


@expect_error("cannot depend on run-time values")
def run_time_array_shape(x, tiles, ragged):
    cuda.local.array(dtype=np.int32, shape=(2, x.size))  # here


@expect_error("a tensor map cannot be indexed")
def reading_a_map(x, tiles, ragged):
    x[0] = tiles[0, 0]  # here


@expect_error("a tensor map cannot be indexed")
def writing_a_map(x, tiles, ragged):
    tiles[x.size, 0] = 1  # here


@expect_error(r"no attribute 'threadidx'; did you mean threadIdx\?")
def misspelt_attribute(x, tiles, ragged):
    x[0] = cuda.threadidx.x  # here


@expect_error("name 'missing' is not defined")
def undefined_name(x, tiles, ragged):
    x[0] = missing  # noqa: F821  # here


@cuda.jit(device=True)
def get_length(x):
    return x.length  # here


@expect_error("Unknown attribute 'length'")
def unknown_attribute_in_a_plain_helper(x, tiles, ragged):
    x[0] = get_length(x)


@expect_error("too many positional arguments")
def too_many_arguments_for_a_plain_helper(x, tiles, ragged):
    x[0] = get_length(x, 1)  # here


@expect_error(r"Numba cannot compile getitem\(.*Unsupported array index type float32")
def float_index_of_an_array(x, tiles, ragged):
    x[0] = x[x[0]]  # here


@expect_error("unsupported opcode")
def unsupported_python(x, tiles, ragged):
    import math  # here

    x[0] = math.pi


def test_numbas_error_is_kept_as_the_cause():
    with pytest.raises(CompileError) as caught:
        nh.compile_for(comparing_a_function, ARGS)
    assert "candidate implementations" in str(caught.value.__cause__)


@pytest.mark.parametrize("name", CASES)
def test_compile_error(name):
    function, message, options = CASES[name]
    kernel = cuda.jit(function, launch_bounds=options.get("launch_bounds"))
    with pytest.raises(CompileError, match=message) as caught:
        nh.compile_for(kernel, ARGS, arch=options.get("arch", "sm_90a"))
    assert caught.value.line.file == __file__
    assert caught.value.line.text.endswith("# here")
    assert len(str(caught.value).splitlines()) == 3
