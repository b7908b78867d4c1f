#include "wrappers.h"

#include "fields.h"

typedef const mha_tensor *tensor;

typedef mha_status gpu_attention(tensor, tensor, tensor, tensor, const mha_options *, void *);
typedef mha_status gpu_attention_backward(tensor, tensor, tensor, tensor, const mha_options *,
                                          const mha_gradients *, void *);

/* Calls `cpu_function`, or its twin of type `gpu_type` if the call goes to the GPU. */
#define ON_DEVICE(c, cpu_function, gpu_type, ...)                                                  \
    ((c).gpu.function ? ((gpu_type *)(c).gpu.function)(__VA_ARGS__, (c).gpu.context)               \
                      : cpu_function(__VA_ARGS__))

static int64_t last_axis(tensor t) {
    return t->rank > 0 ? t->shape[t->rank - 1] : 0;
}

/* Allocates the result unless the caller gave one. */
static bool ensure_output(call *c, tensor like, int64_t width, tensor *output, PyObject **result) {
    if (*output || !like)
        return true;
    *result = call_new_output(c, like, width, output);
    return *result != nullptr;
}

/* (q, k, v, out, options) -> out */
static PyObject *attention(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    call c;
    call_begin(&c, module, false);
    if (!call_arguments(&c, args, count, 5))
        return nullptr;
    tensor q, k, v, out;
    stored_options s;
    PyObject *result = args[3];
    bool ok = call_input(&c, args[0], "q", &q) && call_input(&c, args[1], "k", &k) &&
              call_input(&c, args[2], "v", &v) &&
              call_tensor(&c, args[3], "out", ROLE_OUTPUT, &out) && read_options(&c, args[4], &s) &&
              (!v || ensure_output(&c, q, last_axis(v), &out, &result));
    RUN_UNLOCKED(ok, &c, ON_DEVICE(c, mha_attention, gpu_attention, q, k, v, out, &s.options));
    return call_end(&c, ok, result);
}

/* (q, k, heads, queries, weights, options) */
static PyObject *attention_weights(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    call c;
    call_begin(&c, module, false);
    tensor q, k, heads, queries, weights;
    stored_options s;
    bool ok = check_argument_count(count, 6) && call_input(&c, args[0], "q", &q) &&
              call_input(&c, args[1], "k", &k) &&
              call_tensor(&c, args[2], "heads", ROLE_INDICES, &heads) &&
              call_tensor(&c, args[3], "queries", ROLE_INDICES, &queries) &&
              call_tensor(&c, args[4], "weights", ROLE_OUTPUT, &weights) &&
              read_options(&c, args[5], &s);
    RUN_UNLOCKED(ok, &c, mha_attention_weights(q, k, heads, queries, weights, &s.options));
    return call_end(&c, ok, Py_None);
}

/* (q, k, v, out, options, gradients) */
static PyObject *attention_backward(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    call c;
    call_begin(&c, module, true);
    tensor q, k, v, out;
    stored_options s;
    mha_gradients gradients;
    bool ok = call_arguments(&c, args, count, 6) && call_input(&c, args[0], "q", &q) &&
              call_input(&c, args[1], "k", &k) && call_input(&c, args[2], "v", &v) &&
              call_input(&c, args[3], "out", &out) && read_options(&c, args[4], &s) &&
              read_gradients(&c, args[5], &gradients);
    RUN_UNLOCKED(ok, &c,
                 ON_DEVICE(c, mha_attention_backward, gpu_attention_backward, q, k, v, out,
                           &s.options, &gradients));
    return call_end(&c, ok, Py_None);
}

/* (out, normalizer, part_out, part_normalizer) */
static PyObject *merge(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    call c;
    call_begin(&c, module, false);
    tensor out, normalizer, part_out, part_normalizer;
    bool ok = check_argument_count(count, 4) &&
              call_tensor(&c, args[0], "out", ROLE_OUTPUT, &out) &&
              call_tensor(&c, args[1], "normalizer", ROLE_OUTPUT, &normalizer) &&
              call_input(&c, args[2], "part_out", &part_out) &&
              call_input(&c, args[3], "part_normalizer", &part_normalizer);
    RUN_UNLOCKED(ok, &c, mha_merge(out, normalizer, part_out, part_normalizer));
    return call_end(&c, ok, Py_None);
}

/* (arguments, options) -> y, or None if the arguments hold one */
static PyObject *layer_forward(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    call c;
    call_begin(&c, module, false);
    layer_arguments a;
    stored_options s;
    PyObject *result = Py_None;
    bool ok = check_argument_count(count, 2) && read_layer(&c, args[0], &a) &&
              read_options(&c, args[1], &s);
    if (ok && a.layer.output.weight)
        ok = ensure_output(&c, a.io.x, a.layer.output.weight->shape[0], &a.io.y, &result);
    RUN_UNLOCKED(ok, &c, mha_layer_forward(&a.layer, &a.io, &s.options));
    return call_end(&c, ok, result);
}

/* (arguments, options, gradients) */
static PyObject *layer_backward(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    call c;
    call_begin(&c, module, true);
    layer_arguments a;
    stored_options s;
    mha_layer_gradients gradients;
    bool ok = check_argument_count(count, 3) && read_layer(&c, args[0], &a) &&
              read_options(&c, args[1], &s) && read_layer_gradients(&c, args[2], &gradients);
    RUN_UNLOCKED(ok, &c, mha_layer_backward(&a.layer, &a.io, &s.options, &gradients));
    return call_end(&c, ok, Py_None);
}

/* (cache, k, v, counts) */
static PyObject *cache_append(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    call c;
    call_begin(&c, module, false);
    mha_cache *cache;
    tensor k, v, counts;
    bool ok = check_argument_count(count, 4) && read_cache(args[0], &cache) &&
              call_input(&c, args[1], "k", &k) && call_input(&c, args[2], "v", &v) &&
              call_tensor(&c, args[3], "counts", ROLE_INDICES, &counts);
    RUN_UNLOCKED(ok, &c, mha_cache_append(cache, k, v, counts));
    return call_end(&c, ok, Py_None);
}

static PyObject *change_cache(PyObject *module, PyObject *const *args, Py_ssize_t count,
                              const char *name, mha_status (*change)(mha_cache *, tensor)) {
    call c;
    call_begin(&c, module, false);
    mha_cache *cache;
    tensor indices;
    bool ok = check_argument_count(count, 2) && read_cache(args[0], &cache) &&
              call_tensor(&c, args[1], name, ROLE_INDICES, &indices);
    RUN_UNLOCKED(ok, &c, change(cache, indices));
    return call_end(&c, ok, Py_None);
}

/* (cache, lengths) */
static PyObject *cache_truncate(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    return change_cache(module, args, count, "lengths", mha_cache_truncate);
}

/* (cache, sources) */
static PyObject *cache_reorder(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    return change_cache(module, args, count, "sources", mha_cache_reorder);
}

/* (cache, q, options) -> out */
static PyObject *cache_attention(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    call c;
    call_begin(&c, module, false);
    mha_cache *cache;
    tensor q, out = nullptr;
    stored_options s;
    PyObject *result = Py_None;
    bool ok = check_argument_count(count, 3) && read_cache(args[0], &cache) &&
              call_input(&c, args[1], "q", &q) && read_options(&c, args[2], &s) &&
              ensure_output(&c, q, last_axis(&mha_cache_view(cache)->v), &out, &result);
    RUN_UNLOCKED(ok, &c, mha_cache_attention(cache, q, out, &s.options));
    return call_end(&c, ok, result);
}

PyMethodDef tensor_functions[] = {
    FAST_FUNCTION(attention),

    FAST_FUNCTION(attention_weights),
    FAST_FUNCTION(attention_backward),
    FAST_FUNCTION(merge),
    FAST_FUNCTION(layer_forward),
    FAST_FUNCTION(layer_backward),
    FAST_FUNCTION(cache_append),
    FAST_FUNCTION(cache_truncate),
    FAST_FUNCTION(cache_reorder),
    FAST_FUNCTION(cache_attention),
    {0},
};
