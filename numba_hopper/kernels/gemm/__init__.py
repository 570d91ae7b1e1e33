"""The GEMM behind `matmul`, and its components, from which you can assemble a kernel of your own.

On the host, a call passes through these modules in order:

    api             Validates the arguments, and reduces them to 3-D problems.
    float32         Splits `float32` operands into bf16 terms.
    planning        Builds each launch: the traits, the tensor maps and the grid.
    heuristics      Chooses the `schedule`, by `cost_model`.
    operands        Repacks an operand that TMA cannot load.

`traits` is the kernel's compile-time configuration. On the device, with the counterparts in CUTLASS:

    kernel          The entry point, and the loop of each warpgroup's role (GemmUniversal).
    tile_scheduler  Assigns tiles to clusters, as does `stream_k` (TileScheduler).
    loaders         Fill the shared-memory stages (CollectiveMma::load).
    consumers       Issue the MMAs (CollectiveMma::mma).
    epilogue        Stores the accumulator (CollectiveEpilogue).
    fusion          Applies scales and the user's function (FusionCallbacks).

`tutorial` is a separate, simpler GEMM in one file, and the place to start reading.
"""

from numba_hopper.kernels.gemm.consumers import (
    MmaSyncConsumer,
    PromotingConsumer,
    WgmmaConsumer,
    make_consumer,
)
from numba_hopper.kernels.gemm.epilogue import (
    OverlappedEpilogue,
    SplitKEpilogue,
    SubtileEpilogue,
    make_epilogue,
)
from numba_hopper.kernels.gemm.fusion import EpilogueOp
from numba_hopper.kernels.gemm.kernel import consume, consume_pingpong, load_and_consume, produce, run_gemm
from numba_hopper.kernels.gemm.loaders import CpAsyncLoader, Stages, TmaLoader, make_loader, make_stages
from numba_hopper.kernels.gemm.schedule import Schedule
from numba_hopper.kernels.gemm.stream_k import (
    StreamKFixup,
    StreamKParams,
    StreamKScheduler,
    make_stream_k_fixup,
)
from numba_hopper.kernels.gemm.tile_scheduler import (
    TileScheduler,
    TileSchedulerParams,
    TileWidths,
    WorkTile,
    make_scheduler_params,
)
from numba_hopper.kernels.gemm.traits import GemmTraits, OperandLayout
from numba_hopper.kernels.gemm.tutorial import gemm_kernel

__all__ = [
    "CpAsyncLoader",
    "EpilogueOp",
    "GemmTraits",
    "MmaSyncConsumer",
    "OperandLayout",
    "OverlappedEpilogue",
    "PromotingConsumer",
    "Schedule",
    "SplitKEpilogue",
    "Stages",
    "StreamKFixup",
    "StreamKParams",
    "StreamKScheduler",
    "SubtileEpilogue",
    "TileScheduler",
    "TileSchedulerParams",
    "TileWidths",
    "TmaLoader",
    "WgmmaConsumer",
    "WorkTile",
    "consume",
    "consume_pingpong",
    "gemm_kernel",
    "load_and_consume",
    "make_consumer",
    "make_epilogue",
    "make_loader",
    "make_scheduler_params",
    "make_stages",
    "make_stream_k_fixup",
    "produce",
    "run_gemm",
]
