/* The table of kernels that each ISA fills from the templates in kernels/. Kernels hold no state,
 * allocate nothing and schedule nothing; the rest of src/cpu/ uses no intrinsics.
 *
 * A "real" is the accumulator type, float or double. A "cell" has the size of a real and is what
 * the multiply instruction reads: one real, or two bf16 that are neighbours along the axis that a
 * product sums over. Buffers start on a cache line, and their strides count reals. */
#ifndef MHA_CPU_KERNELS_H
#define MHA_CPU_KERNELS_H

#include "attention/range.h"

constexpr int MHA_MAX_LANES = 64;      /* rows in a panel */
constexpr int MHA_MAX_TILE_KEYS = 512; /* keys in a tile */
constexpr int MHA_FEW_ROWS = 8; /* up to this many rows cannot fill the lanes: see few_rows.h */

/* Rows that lie a stride apart, or else anywhere: in several heads, or in pages. */
typedef struct mha_rows {
    char *first;
    int64_t count, columns;
    int64_t stride, step; /* bytes to the next row, and to the next column */
    mha_dtype dtype;
    char *const *list;    /* if not null, the rows' addresses, in place of `first` and `stride` */
    const double *scales; /* one for each row: i8 rows need them, and stores may have them */
} mha_rows;

MHA_INLINE char *mha_row_start(const mha_rows *rows, int64_t row) {
    return rows->list ? rows->list[row] : rows->first + row * rows->stride;
}

/* An address to fetch early, and never to read: it may lie outside the tensor. */
MHA_INLINE char *mha_guess(const char *start, int64_t offset) {
    return (char *)((uintptr_t)start + (uintptr_t)offset); /* NOLINT(performance-no-int-to-ptr) */
}

/* `count` rows of a view, a stride apart. */
MHA_INLINE mha_rows mha_view_rows(const mha_view *view, char *first, int64_t count,
                                  int64_t columns) {
    return (mha_rows){first,        count,       columns, view->row,
                      view->column, view->dtype, nullptr, nullptr};
}

/* Whether it is the columns that lie dense, as in a transposed view. */
MHA_INLINE bool mha_lie_transposed(const mha_rows *rows) {
    return rows->step != rows->stride && rows->stride == mha_element_size(rows->dtype) &&
           !rows->list && rows->count >= 4 && rows->columns > 1 && rows->dtype != MHA_I8;
}

MHA_INLINE mha_rows mha_some_rows(mha_rows rows, int64_t first, int64_t count) {
    if (rows.list)
        rows.list += first;
    else if (first)
        rows.first += first * rows.stride;
    rows.count = count;
    return rows;
}

/* What rows were before they were cut into tasks or copied. */
typedef struct mha_origin {
    int64_t columns;
    mha_dtype dtype;
} mha_origin;

typedef enum mha_update {
    MHA_SET,           /* c = a b */
    MHA_ADD,           /* c = a b + c */
    MHA_RESCALE_LANES, /* c = a b + c * rescale[lane] */
    MHA_RESCALE_ROWS,  /* c = a b + c * rescale[row] */
} mha_update;

/* Which operand holds attention weights in which -0.0 marks a hidden pair. Such a term is left
 * out, even if the other operand is NaN; all other terms give the same bits as without a guard. */
typedef enum mha_guard {
    MHA_UNGUARDED,
    MHA_GUARD_A,
    MHA_GUARD_B,
    MHA_GUARD_ZEROS_OF_A, /* of either sign: the gradients of hidden keys and values */
} mha_guard;

/* The broadcast operand of a product, which can be read where it lies. */
typedef struct mha_operand {
    const char *cells;
    int64_t row, step; /* bytes to the next row of c, and to the next cell of the sum */
} mha_operand;

/* A product can fetch this many sets of rows into the CPU's cache while it runs. */
constexpr int MHA_PREFETCHES = 2;

/* A product sums this many cells in registers before it adds them to c, which keeps the rounding
 * error of a long sum small. */
constexpr int MHA_RUN_CELLS = 256;

/* Where each row of a may be other than 0, in elements that count from `origin` at its first. A
 * product of a single run can skip the rest. */
typedef struct mha_spans {
    const int32_t *begin, *end;
    int64_t origin;
} mha_spans;

/* c[rows][lanes] from a[rows][depth] and b[depth][lanes]; `lanes` is whole vectors. */
typedef struct mha_product {
    void *c;
    mha_operand a;
    const void *b;
    int64_t c_stride, b_stride;
    int64_t rows, lanes, depth;
    int64_t quad_lanes; /* 0, or the rows that pack_quads() put in b. Then a is dense, and not
                           guarded */
    mha_update update;
    mha_guard guard;
    const double *scale; /* of a b, or null */
    const void *bias; /* null, or a mask's reals to add next, as [row][lane]. Needs a single run */
    int64_t bias_stride;
    const void *rescale;
    void *tops;       /* null, or for each lane a real to raise to the largest c of some rows: */
    mha_range topped; /* these. Needs MHA_SET and a single run */
    const mha_spans *spans;   /* or null */
    const mha_rows *prefetch; /* MHA_PREFETCHES of them, or null */
} mha_product;

/* Up to MHA_MAX_LANES (query, head) rows that share a KV head. The MHA_SPARE_LANES entries after
 * them repeat the last row, if `lanes` is more than `rows`. */
constexpr int MHA_SPARE_LANES = 16;
constexpr int MHA_PANEL_ROOM = MHA_MAX_LANES + MHA_SPARE_LANES;
typedef struct mha_panel {
    int64_t rows, lanes;
    bool consecutive; /* its rows are successive queries of one head */
    mha_range seen;   /* the keys that any row sees */
    mha_range clear;  /* the keys that every row's range holds */
    bool reads_mask;  /* the array mask says more than the ranges do */
    bool has_holes;   /* it is worth searching for tiles that it hides */
    int32_t head[MHA_PANEL_ROOM], query[MHA_PANEL_ROOM], position[MHA_PANEL_ROOM];
    int32_t begin[MHA_PANEL_ROOM], end[MHA_PANEL_ROOM];
    uint32_t dropout_start[MHA_PANEL_ROOM], dropout_salt[MHA_PANEL_ROOM];
    double slope[MHA_PANEL_ROOM], gate[MHA_PANEL_ROOM];
} mha_panel;

/* The scores of a panel over some keys. They lie as [key][lane], so that softmax is lane-wise,
 * or, for few rows, as [row][key]. */
typedef struct mha_tile {
    const mha_panel *panel;
    void *scores;
    int64_t stride;
    mha_range keys;
    bool by_row;
    bool careful;     /* mark hidden pairs for a guarded product */
    mha_range topped; /* the keys, counted from its first, that `next_top` has met already */
    bool has_bias;    /* the product has added the mask */
} mha_tile;

/* Reals: one for each lane of a panel, or each row of a by_row tile. */
typedef struct mha_softmax_state {
    void *top, *sum;
    void *next_top; /* `top`, which a product may raise ahead of the step */
    void *rescale;  /* what the latest step multiplied the earlier terms by */
} mha_softmax_state;

/* What backward knows of a tile besides its scores. */
typedef struct mha_tile_gradient {
    const void *top, *inverse, *delta; /* for each lane: see gradient.h */
    void *gradient;                    /* in: of the heads' weights; out: of the scores */
    void *stacked;                     /* paired kernels: room for dS as pack_stacked() gives it */
    const void *of_weights;            /* the gradient of the returned weights, or null */
} mha_tile_gradient;

/* Sums over the keys of a tile, for each lane. */
typedef enum mha_measure {
    MHA_SUM_VISIBLE,
    MHA_SUM_WEIGHT,
    MHA_SUM_WEIGHTED_SCORE, /* of weight * (score - top) */
    MHA_SUM_DISTANCE,
    MHA_SUM_DUPLICATE,
    MHA_SUM_DUPLICATE_KEYS,
    MHA_SUM_INDUCTION,
    MHA_SUM_INDUCTION_KEYS,
    MHA_SUM_SINK,
    MHA_SUM_SINK_KEYS,
    MHA_SUMS,
} mha_measure;

typedef struct mha_measures {
    int32_t token[MHA_MAX_LANES];             /* at each row's position */
    int32_t has_token[MHA_MAX_LANES];         /* -1 if that is a key, or else 0 */
    int32_t key_token[MHA_MAX_TILE_KEYS + 1]; /* from the key before the tile on */
    bool has_tokens, is_sink[MHA_MAX_TILE_KEYS];
    double sums[MHA_SUMS][MHA_MAX_LANES];
    double previous[MHA_MAX_LANES], next[MHA_MAX_LANES]; /* weights, with hidden pairs marked */
} mha_measures;

typedef struct mha_statistic_totals {
    double sums[MHA_STAT_COUNT], counts[MHA_STAT_COUNT];
} mha_statistic_totals;

typedef struct mha_kernels {
    mha_dtype real;                     /* MHA_F32 or MHA_F64 */
    int64_t real_size;                  /* its bytes */
    bool paired;                        /* a cell is two bf16 */
    int64_t vector;                     /* reals in a vector */
    int64_t panel;                      /* lanes that the micro-kernel covers */
    const struct mha_kernels *unpaired; /* this ISA's kernels whose cells are reals */

    /* pack.h. Each fills whole cells with zeros, and whole vectors: the first with zeros, the last
     * by repeating its last row, and the other either way. */
    void (*pack_rows)(void *cells, int64_t stride, const mha_rows *rows);    /* [row][column] */
    void (*pack_stacked)(void *cells, int64_t stride, const mha_rows *rows); /* pairs rows */
    void (*pack_panel)(void *cells, int64_t stride, const mha_rows *rows);   /* [column][row] */

    /* quads.h, or null: for up to a vector of rows, a quicker b than pack_panel() makes. It needs
     * the room of 3 cells more. */
    void (*pack_quads)(void *cells, const mha_rows *rows);

    /* store.h. These return whether every value was finite. `bias` has a real for each column, or
     * is null. */
    bool (*store_rows)(const mha_rows *rows, const void *reals, int64_t stride, const void *bias);
    bool (*store_panel)(const mha_rows *rows, const void *reals, int64_t stride, const void *bias);
    void (*add_rows)(const mha_rows *rows, const void *reals, int64_t stride);
    void (*dot_rows)(double *dots, const mha_rows *a, const mha_rows *b);

    /* multiply.h */
    void (*multiply)(const mha_product *product);
    double (*peak_loop)(int64_t rounds); /* returns the FLOPs done */

    /* few_dots.h and few_sums.h: c[i][j] = scale a[i] . rows[j], and c[i][:] += sum of a[i][j]
     * rows[j], with a in cells. The order of that sum depends on the rows' `origin`. While
     * they read a row, they fetch what lies `ahead` bytes past it, or if that is 0, later rows. */
    void (*few_dots)(void *c, int64_t c_stride, const void *a, int64_t a_stride, int64_t a_rows,
                     double scale, const mha_rows *rows, int64_t ahead);
    void (*few_sums)(void *c, int64_t c_stride, const void *a, int64_t a_stride, int64_t a_rows,
                     const mha_rows *rows, int64_t ahead, mha_origin origin, bool guarded);

    /* rules.h. `bias` and `slopes` may be null. They lie as the tile does, but for a stride. */
    void (*apply_rules)(const mha_tile *tile, const mha_problem *problem, const void *bias,
                        int64_t bias_stride, void *slopes);
    void (*drop)(const mha_tile *tile, double rate, double gain);

    /* softmax.h. Paired kernels put the weights in `stacked`, as pack_stacked() would, if given. */
    void (*softmax_step)(const mha_tile *tile, const mha_softmax_state *state, void *stacked);
    void (*close_softmax)(double *factors, const mha_softmax_state *state, const void *sinks,
                          int64_t lanes, double gain);

    /* gradient.h. The paired one takes only plain tiles, and leaves cells as pack_rows() does. */
    void (*softmax_gradient)(const mha_tile *tile, const mha_problem *problem,
                             const mha_tile_gradient *gradient);
    void (*multiply_elements)(void *reals, const void *factors, int64_t count);

    /* measure.h */
    void (*normalize)(const mha_tile *tile, const void *top, const void *inverse,
                      mha_measures *measures);
    void (*strongest)(const mha_tile *tile, int64_t count, int32_t *keys, void *weights);

    /* statistics.h: reals as [statistic][MHA_MAX_LANES], with -0.0 where one does not apply. */
    void (*define_statistics)(void *statistics, const mha_measures *measures, const void *inverse,
                              int64_t lanes);
    /* Over rows of such reals, in order. `counted` is null, or has a flag for each. */
    void (*add_statistics)(mha_statistic_totals *totals, const mha_rows *rows, const char *counted,
                           int64_t counted_stride);

    /* scan.h: how many of the first, or last, bytes repeat the 8-byte pattern. */
    int64_t (*leading_run)(const char *bytes, int64_t count, uint64_t pattern);
    int64_t (*trailing_run)(const char *bytes, int64_t count, uint64_t pattern);

    /* scan.h */
    double (*largest_magnitude)(const mha_rows *rows); /* infinite if any is NaN */
} mha_kernels;

/* The kernels for operands of this dtype. */
mha_status mha_kernels_for(mha_dtype dtype, const mha_kernels **kernels);

/* Scalar access to a buffer of reals, and sizes in it. */

MHA_INLINE char *mha_reals_at(const mha_kernels *kernels, const void *reals, int64_t index) {
    return (char *)reals + index * kernels->real_size;
}

MHA_INLINE int64_t mha_reals_in(const mha_kernels *kernels, int64_t bytes) {
    return kernels->real == MHA_F64 ? bytes / 8 : bytes / 4;
}

MHA_INLINE double mha_get_real(const mha_kernels *kernels, const void *reals, int64_t index) {
    if (kernels->real == MHA_F64) {
        double wide;
        memcpy(&wide, (const char *)reals + index * 8, 8);
        return wide;
    }
    float single;
    memcpy(&single, (const char *)reals + index * 4, 4);
    return single;
}

MHA_INLINE void mha_set_real(const mha_kernels *kernels, void *reals, int64_t index, double value) {
    const float single = (float)value;
    if (kernels->real == MHA_F64)
        memcpy((char *)reals + index * 8, &value, 8);
    else
        memcpy((char *)reals + index * 4, &single, 4);
}

MHA_INLINE mha_rows mha_buffer_rows(const mha_kernels *kernels, const void *reals, int64_t stride,
                                    int64_t count, int64_t columns) {
    const int64_t size = kernels->real_size;
    return (mha_rows){(char *)reals, count,         columns, stride * size,
                      size,          kernels->real, nullptr, nullptr};
}

MHA_INLINE int64_t mha_whole_vectors(const mha_kernels *kernels, int64_t count) {
    return (count + kernels->vector - 1) & -kernels->vector;
}

MHA_INLINE int64_t mha_cells(const mha_kernels *kernels, int64_t elements) {
    return kernels->paired ? (elements + 1) >> 1 : elements;
}

/* Whether a product can read these rows where they lie, summing along them. */
MHA_INLINE bool mha_rows_are_cells(const mha_kernels *kernels, const mha_rows *rows) {
    if (kernels->paired)
        return !rows->list && rows->dtype == MHA_BF16 && rows->step == 2 && rows->columns % 2 == 0;
    return !rows->list && rows->dtype == kernels->real && rows->step == kernels->real_size;
}

/* A stride for rows of `count` reals: an odd number of cache lines, so that a column of them
 * spreads over all the cache's sets. */
MHA_INLINE int64_t mha_padded_stride(const mha_kernels *kernels, int64_t count) {
    const int64_t lines = ((count * kernels->real_size + 63) >> 6) | 1;
    return kernels->real == MHA_F64 ? lines * 8 : lines * 16;
}

#endif
