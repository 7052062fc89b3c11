"""Every threshold of the CUDA backend. They are estimates from data sheets, until `bench.tuning` corrects them.

Other modules read them as `tuning.NAME` when they need them. They decide speed, not accuracy.
"""

# device="auto": a host job goes to the GPU if that saves more time than it costs.
START_SECONDS = 1.5  # importing CuPy, creating a context, loading cuBLAS and cuSOLVER
CALL_SECONDS = 3e-3  # the launches and waits of one job on a running GPU
LINK_BYTES = 20e9  # per second, host to device
CORE_FLOPS = 1e11  # one CPU core, counting a symmetric product as a full one
CORE_BYTES = 4e9  # per second, for one core's pass over its share of the data

# Rates by which plans choose a solver.
PROCESSOR_FLOPS = 4e11  # float32 or full-rate float64 products, on one multiprocessor
SPARSE_FLOPS = 2e11
EIGH_FLOPS = 2e11  # d³ over the seconds of a full eigh, near d = 2000; it is lower for smaller d
FAST_FLOAT64_RATIO = 4  # a device is fast if float64 takes at most this many times as long as float32

# Strategies, by the number of features.
NARROW_UP_TO = 64  # the fused kernel; it cannot take more than 92
NARROW_UP_TO_SLOW = 16  # the same, where float64 is slow and float32 is allowed
SPLIT_UP_TO = 1024  # above this, one symmetric product has enough tiles to fill a device
BYTES_FROM = 128  # 8-bit data as one int8 slice
SLICES_FROM = 384  # other data as three
EXACT_SECONDS = 5e-4  # a float64 product that takes less than this is not worth approximating

# The int8 strategies.
CUT_WAVES = 2  # a block has enough runs to fill the device this many times ...
CUT_RUN_RATIO = 8  # ... but a run has at least this many rows per feature, since each writes a d x d product
BAND_ROWS = 512  # a symmetric product is computed in bands of at least this many rows, up to the diagonal
MAX_BANDS = 8

# eigh
EIGH_COLUMN_SECONDS = 1e-5  # the launches of the tridiagonal reduction, for each column
HOST_EIGH_UP_TO = 192
DEVICE_EIGH_UP_TO = 23_000  # cuSOLVER's 32-bit workspace sizes are reported to overflow a little above this

# Transfers and blocks.
PINNED_BYTES = 8 << 20  # each chunk; CuPy rounds pinned allocations up to a power of two
COPY_THREADS = 12  # at most; each fills one chunk at a time
QUEUED_CHUNKS = 6  # further chunks, queued on the link
MIN_COPY_BYTES = 1 << 20  # the least that is worth passing to a thread
DIRECT_BYTES = 2 << 20  # less than this is copied in one call, with no second stream
HOST_BLOCK_BYTES = 128 << 20  # as stored; the first block's upload overlaps nothing
BLOCK_BYTES = 1 << 30  # as float64
STREAM_BUFFER_BYTES = 256 << 20  # small batches are buffered on the device until they fill this


def get_cut_constants(is_column_major: bool) -> dict[str, int]:
    """The tiling of `cut.cu`."""
    return {"COLUMNS": 8 if is_column_major else 16, "THREADS": 256, "RESIDENT_BLOCKS": 3}
