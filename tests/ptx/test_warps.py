import numpy as np
import pytest
from numba import cuda

from numba_hopper import cluster, ptx


@pytest.mark.parametrize("mask", [0xFFFFFFFF, 0x0000FF00, 0x80000000])
def test_elect_picks_one_lane_of_the_mask(run, mask):
    @cuda.jit
    def kernel(out):
        t = cuda.threadIdx.x
        if mask >> (t % 32) & 1:
            out[t // 32, t % 32] = ptx.elect_sync(mask) + 2 * ptx.elect_sync(mask)

    out = np.zeros((2, 32), np.int32)
    run(kernel)[1, 64](out)
    assert sorted(out[out != 0]) == [3, 3]
    assert out.sum(axis=1).tolist() == [3, 3]


def test_registers_move_between_warpgroups(run):
    @cuda.jit(launch_bounds=(384, 1))
    def kernel(out):
        t = cuda.threadIdx.x
        if t < 128:
            ptx.setmaxnreg_dec(40)
            out[t] = -1
        else:
            ptx.setmaxnreg_inc(232)
            out[t] = t

    out = np.zeros(384, np.int32)
    run(kernel)[1, 384](out)
    np.testing.assert_array_equal(out, np.where(np.arange(384) < 128, -1, np.arange(384)))


def test_cluster_registers_in_three_dimensions(run):
    @cuda.jit
    def kernel(out):
        cluster.dims(2, 1, 2)
        row = out[cuda.blockIdx.z, cuda.blockIdx.y, cuda.blockIdx.x]
        row[0], row[1], row[2] = ptx.cluster_ctaid("x"), ptx.cluster_ctaid("y"), ptx.cluster_ctaid("z")
        row[3], row[4], row[5] = ptx.clusterid("x"), ptx.clusterid("y"), ptx.clusterid("z")
        row[6], row[7], row[8] = ptx.cluster_nctaid("x"), ptx.cluster_nctaid("y"), ptx.cluster_nctaid("z")
        row[9], row[10], row[11] = ptx.nclusterid("x"), ptx.nclusterid("y"), ptx.nclusterid("z")
        row[12], row[13], row[14], row[15] = cluster.rank(), cluster.size(), cluster.index(), cluster.count()
        row[16] = ptx.is_explicit_cluster()

    out = np.zeros((4, 3, 4, 17), np.int32)
    run(kernel)[(4, 3, 4), 1](out)
    for z, y, x in np.ndindex(4, 3, 4):
        indices = [x % 2, 0, z % 2, x // 2, y, z // 2]
        linear = [x % 2 + 2 * (z % 2), 4, x // 2 + 2 * (y + 3 * (z // 2)), 12]
        assert out[z, y, x].tolist() == [*indices, 2, 1, 2, 2, 3, 2, *linear, 1]
