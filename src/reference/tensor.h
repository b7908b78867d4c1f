/* Slow and plain access to the elements of any tensor, as doubles. */
#ifndef MHA_REFERENCE_TENSOR_H
#define MHA_REFERENCE_TENSOR_H

#include <multihead.h>

#ifdef __cplusplus
extern "C" {
#endif

/* An index or a shape. An index lines up with a tensor's last axes and broadcasts as NumPy does:
 * entries for axes that the tensor lacks, or has with size 1, are ignored. */
typedef struct ref_index {
    int rank;
    int64_t at[MHA_MAX_RANK];
} ref_index;

ref_index ref_extend(ref_index index, int count, const int64_t *more);

/* For C: REF_INDEX(2, 3) is (2, 3), and REF_AT(batch, h, i) is (batch..., h, i). */
#define REF_AT(index, ...)                                                                         \
    ref_extend(index, (int)(sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t)),                   \
               (int64_t[]){__VA_ARGS__})
#define REF_INDEX(...) REF_AT((ref_index){}, __VA_ARGS__)

/* The shape less its last `dropped` axes. */
ref_index ref_shape(const mha_tensor *tensor, int dropped);

/* The size of an axis counted from the end, -1 being the last; 1 if the tensor lacks it. */
int64_t ref_extent(const mha_tensor *tensor, int axis);

int64_t ref_count(ref_index shape);

/* Row-major iteration. A rank of -1 marks the end. */
ref_index ref_first(ref_index shape);
void ref_advance(ref_index *index, ref_index shape);
#define REF_EACH(index, shape)                                                                     \
    for (ref_index index##_end = (shape), (index) = ref_first(index##_end); (index).rank >= 0;     \
         ref_advance(&(index), index##_end))

size_t ref_dtype_size(mha_dtype dtype);
void *ref_address(const mha_tensor *tensor, ref_index index);
double ref_get(const mha_tensor *tensor, ref_index index);

/* These three do nothing to a null tensor, which is an output that nobody asked for. */
void ref_set(const mha_tensor *tensor, ref_index index, double value);
void ref_add(const mha_tensor *tensor, ref_index index, double value);
void ref_fill(const mha_tensor *tensor, double value);

/* Zeroed memory, and a dense f64 tensor in such memory. Release them with free(). */
void *ref_allocate(int64_t count, size_t size);
mha_tensor ref_zeros(ref_index shape);

#ifdef __cplusplus
}
#endif

#endif
