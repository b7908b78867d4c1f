/* The compile-time shape of a tile kernel, and the registers that go with it.
 *
 * A block holds some rows of one side (queries, or keys) in shared memory, and streams the other
 * side past them, a tile at a time. Each warp owns HELD of the held rows. */
#pragma once

#include "cuda/place.cuh"

namespace mha::cuda {

constexpr int most_warps = 4;
constexpr int most_threads = 32 * most_warps;

/* A ROWS x COLUMNS matrix of floats spread over a warp, as 16x8 accumulators of mma.m16n8k16: a
 * lane has rows lane / 4 + 8i and columns lane % 4 * 2 + {0, 1} + 8j. Loops over it must unroll,
 * or it would leave the registers. */
template <int ROWS, int COLUMNS> struct Fragment {
    static constexpr int lane_rows = ROWS / 8, lane_columns = COLUMNS / 4;
    static constexpr int size = lane_rows * lane_columns;

    float at[size];

    /* Where the lane's row i meets its column j. */
    static MHA_DEVICE constexpr int index(int i, int j) {
        return (i / 2 * (COLUMNS / 8) + j / 2) * 4 + i % 2 * 2 + j % 2;
    }

    static MHA_DEVICE int row(int i) {
        return lane_index() / 4 + 8 * i;
    }

    static MHA_DEVICE int column(int j) {
        return lane_index() % 4 * 2 + j / 2 * 8 + j % 2;
    }

    /* The accumulator at row 16m and column 8n. */
    MHA_DEVICE float *accumulator(int m, int n) {
        return &at[index(2 * m, 2 * n)];
    }
};

/* Rows in shared memory. The 16 spare bytes after each put any 8 neighbours in different banks. */
struct Tile {
    int offset, row_bytes;

    __host__ __device__ int at(int row, int byte = 0) const {
        return offset + row * (row_bytes + 16) + byte;
    }

    /* The tile that starts at this row: the rest of this one, or the next one. */
    __host__ __device__ Tile from(int row) const {
        return {at(row), row_bytes};
    }
};

/* T          the element type
 * WIDTH      the dim that tiles are padded to, or 0 to take it from the call
 * SLICE      the columns of the result that one block computes
 * HELD       rows for each warp
 * STREAMED   rows in each streamed tile */
template <class T, int WIDTH, int SLICE, int HELD, int STREAMED> struct Shape {
    using Type = T;
    static constexpr int fixed_width = WIDTH, slice = SLICE, held = HELD, streamed = STREAMED;

    using Scores = Fragment<HELD, STREAMED>;
    using Sums = Fragment<HELD, SLICE>;
    using Bits = std::conditional_t<(Scores::size > 32), uint64_t, uint32_t>; /* one per score */

    /* The first tile of a block, after its Place and `rows` of Row. */
    static __host__ __device__ Tile first_tile(const Call &call, int rows) {
        return {row_record(rows), (WIDTH ? WIDTH : call.width) * static_cast<int>(sizeof(T))};
    }

    static __host__ __device__ int row_record(int row) {
        return static_cast<int>(sizeof(Place) + row * sizeof(Row));
    }

    static MHA_DEVICE int first_column(int slice_index) {
        return WIDTH == SLICE ? 0 : slice_index * SLICE;
    }

    /* Whether the 8 columns from `column` on lie in the tile. */
    static MHA_DEVICE bool has_column(Tile tile, int column) {
        return WIDTH || column * static_cast<int>(sizeof(T)) < tile.row_bytes;
    }

    static int slices(int64_t columns) {
        return static_cast<int>(mha_max(mha_ceil_div(columns, SLICE), 1));
    }
};

/* f32 runs the same kernels without tensor cores, in one shape for every dim. */
using PlainShape = Shape<float, 0, 128, 16, 16>;

/* Calls launch(shape) with the shape that Table<T, width> gives for the call. */
template <template <class, int> class Table, class Launch>
mha_status with_shape(const Call &call, Launch launch) {
    const auto by_width = [&](auto element) {
        using T = decltype(element);
        if (call.width <= 64)
            return launch(Table<T, 64>{});
        return call.width <= 128 ? launch(Table<T, 128>{}) : launch(Table<T, most_dim>{});
    };
    if (call.problem.dtype == MHA_F32)
        return launch(PlainShape{});
    return call.problem.dtype == MHA_BF16 ? by_width(bf16{}) : by_width(f16{});
}

/* As many warps as `rows` can occupy and shared memory has room for. Layout(call, held rows)
 * places the kernel's tiles. */
template <class S, class Layout> int count_warps(const Call &call, int64_t rows) {
    int warps = static_cast<int>(mha_clamp(mha_ceil_div(rows, S::held), 1, most_warps));
    while (warps > 1 && Layout(call, warps * S::held).bytes > most_shared_bytes)
        warps--;
    return warps;
}

template <class S> MHA_DEVICE int block_span() {
    return static_cast<int>(block_threads() / 32) * S::held;
}

} // namespace mha::cuda
