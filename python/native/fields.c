#include "fields.h"

#include <string.h>

#include "torch_tensors.h"

typedef struct field field;

/* Stores a value that is not None. `record` is the struct that `f->offset` points into. */
typedef bool field_reader(call *c, const field *f, PyObject *value, void *record);

struct field {
    const char *name;
    field_reader *read;
    size_t offset;
};

static void *place(const field *f, void *record) {
    return (char *)record + f->offset;
}

static bool read_dict(call *c, PyObject *dict, const field *fields, void *record) {
    if (!PyDict_Check(dict)) {
        PyErr_Format(PyExc_TypeError, "expected a dict, not %R", Py_TYPE(dict));
        return false;
    }
    PyObject *key, *value;
    for (Py_ssize_t position = 0; PyDict_Next(dict, &position, &key, &value);) {
        const char *name = PyUnicode_AsUTF8AndSize(key, nullptr);
        if (!name)
            return false;
        const field *f = fields;
        while (f->name && (f->name[0] != name[0] || strcmp(f->name, name) != 0))
            f++;
        if (!f->name) {
            PyErr_Format(PyExc_TypeError, "unexpected keyword argument '%s'", name);
            return false;
        }
        if (value != Py_None && !f->read(c, f, value, record))
            return false;
    }
    return true;
}

/* Replaces Python's message, which would not name the argument. */
static bool refuse(const field *f, PyObject *value, const char *expected) {
    PyErr_Clear();
    PyErr_Format(PyExc_TypeError, "%s must be %s, not %.80R", f->name, expected, value);
    return false;
}

static bool input(call *c, const field *f, PyObject *value, void *record) {
    return call_tensor(c, value, f->name, ROLE_INPUT, (const mha_tensor **)place(f, record));
}

static bool indices(call *c, const field *f, PyObject *value, void *record) {
    return call_tensor(c, value, f->name, ROLE_INDICES, (const mha_tensor **)place(f, record));
}

static bool output(call *c, const field *f, PyObject *value, void *record) {
    return call_tensor(c, value, f->name, ROLE_OUTPUT, (const mha_tensor **)place(f, record));
}

static bool saved(call *c, const field *f, PyObject *value, void *record) {
    return call_tensor(c, value, f->name, ROLE_SAVED, (const mha_tensor **)place(f, record));
}

/* One tensor for the same field of the query, key and value projections, stacked in that order. */
static bool stacked(call *c, const field *f, PyObject *value, void *record, tensor_role role) {
    const mha_tensor *whole, *thirds[3];
    if (!call_tensor(c, value, f->name, role, &whole) || !call_thirds(c, whole, f->name, thirds))
        return false;
    for (size_t i = 0; i < 3; i++)
        *(const mha_tensor **)place(f, (char *)record + i * sizeof(mha_projection)) = thirds[i];
    return true;
}

static bool stacked_input(call *c, const field *f, PyObject *value, void *record) {
    return stacked(c, f, value, record, ROLE_INPUT);
}

static bool stacked_output(call *c, const field *f, PyObject *value, void *record) {
    return stacked(c, f, value, record, ROLE_OUTPUT);
}

static bool flag(call *c, const field *f, PyObject *value, void *record) {
    (void)c;
    int truth = PyObject_IsTrue(value);
    *(bool *)place(f, record) = truth > 0;
    return truth >= 0 || refuse(f, value, "True or False");
}

static bool real(call *c, const field *f, PyObject *value, void *record) {
    (void)c;
    *(double *)place(f, record) = PyFloat_AsDouble(value);
    return !PyErr_Occurred() || refuse(f, value, "a number");
}

static bool integer(call *c, const field *f, PyObject *value, void *record) {
    (void)c;
    *(int64_t *)place(f, record) = PyLong_AsLongLong(value);
    return !PyErr_Occurred() || refuse(f, value, "an integer of 64 bits");
}

static bool scale(call *c, const field *f, PyObject *value, void *record) {
    stored_options *stored = record;
    stored->options.scale = &stored->scale;
    return real(c, f, value, record);
}

static bool q_offset(call *c, const field *f, PyObject *value, void *record) {
    stored_options *stored = record;
    if (!PyLong_Check(value))
        return call_tensor(c, value, f->name, ROLE_INDICES, &stored->options.q_offsets);
    stored->options.q_offset = &stored->q_offset;
    return integer(c, f, value, record);
}

static int64_t window_side(PyObject *pair, Py_ssize_t index) {
    PyObject *side = PySequence_GetItem(pair, index);
    int64_t keys = !side || side == Py_None ? -1 : PyLong_AsLongLong(side);
    Py_XDECREF(side);
    return keys;
}

static bool window(call *c, const field *f, PyObject *value, void *record) {
    (void)c;
    stored_options *stored = record;
    stored->options.window = &stored->window;
    bool is_pair = PySequence_Size(value) == 2;
    if (is_pair)
        stored->window.left = window_side(value, 0);
    if (is_pair && !PyErr_Occurred())
        stored->window.right = window_side(value, 1);
    return (is_pair && !PyErr_Occurred()) ||
           refuse(f, value, "(left, right), each an integer or None");
}

static bool seed(call *c, const field *f, PyObject *value, void *record) {
    (void)c;
    stored_options *stored = record;
    stored->has_seed = true;
    stored->options.seed = PyLong_AsUnsignedLongLongMask(value);
    return !PyErr_Occurred() || refuse(f, value, "an integer");
}

static bool threads(call *c, const field *f, PyObject *value, void *record) {
    (void)c;
    long count = PyLong_AsLong(value);
    if (PyErr_Occurred() || count != (int32_t)count)
        return refuse(f, value, "a small integer");
    *(int32_t *)place(f, record) = (int32_t)count;
    return true;
}

static bool kv_cache(call *c, const field *f, PyObject *value, void *record) {
    (void)c;
    return read_cache(value, (mha_cache **)place(f, record));
}

static const field statistics_fields[] = {
    {"tokens", indices, offsetof(mha_statistics, tokens)},
    {"sink_keys", input, offsetof(mha_statistics, sink_keys)},
    {"counted", input, offsetof(mha_statistics, counted)},
    {"pair_keys", indices, offsetof(mha_statistics, pair_keys)},
    {"means", output, offsetof(mha_statistics, means)},
    {"counts", output, offsetof(mha_statistics, counts)},
    {"pair_weights", output, offsetof(mha_statistics, pair_weights)},
    {"top_keys", output, offsetof(mha_statistics, top_keys)},
    {"top_weights", output, offsetof(mha_statistics, top_weights)},
    {0},
};

static bool statistics(call *c, const field *f, PyObject *value, void *record) {
    stored_options *stored = record;
    stored->statistics = (mha_statistics){};
    stored->options.statistics = &stored->statistics;
    (void)f;
    return read_dict(c, value, statistics_fields, &stored->statistics);
}

/* Users' keywords arrive here, so the outputs have names that nobody gives by mistake. */
static const field option_fields[] = {
    {"mask", input, offsetof(stored_options, options.mask)},
    {"causal", flag, offsetof(stored_options, options.causal)},
    {"q_offset", q_offset, offsetof(stored_options, q_offset)},
    {"scale", scale, offsetof(stored_options, scale)},
    {"window", window, 0},
    {"kv_lens", indices, offsetof(stored_options, options.kv_lens)},
    {"softcap", real, offsetof(stored_options, options.softcap)},
    {"alibi", input, offsetof(stored_options, options.alibi)},
    {"sinks", input, offsetof(stored_options, options.sinks)},
    {"gates", input, offsetof(stored_options, options.gates)},
    {"dropout", real, offsetof(stored_options, options.dropout)},
    {"seed", seed, 0},
    {"q_offsets", indices, offsetof(stored_options, options.q_offsets)},
    {"q_starts", indices, offsetof(stored_options, options.q_starts)},
    {"kv_starts", indices, offsetof(stored_options, options.kv_starts)},
    {"block_table", indices, offsetof(stored_options, options.block_table)},
    {"k_scales", input, offsetof(stored_options, options.k_scales)},
    {"v_scales", input, offsetof(stored_options, options.v_scales)},
    {"threads", threads, offsetof(stored_options, options.threads)},
    {"lse_out", saved, offsetof(stored_options, options.lse)},
    {"normalizer_out", saved, offsetof(stored_options, options.normalizer)},
    {"weights_out", saved, offsetof(stored_options, options.weights)},
    {"statistics_out", statistics, 0},
    {0},
};

bool read_options(call *c, PyObject *dict, stored_options *stored) {
    stored->options = (mha_options){};
    stored->has_seed = false;
    if (!read_dict(c, dict, option_fields, stored))
        return false;
    if (stored->options.dropout > 0 && !stored->has_seed) {
        PyErr_SetString(PyExc_ValueError,
                        "dropout needs a seed here, the same in forward and backward");
        return false;
    }
    if (c->takes_torch && stored->options.threads == 0)
        return torch_read_threads(&stored->options.threads);
    return true;
}

static const field gradient_fields[] = {
    {"out", input, offsetof(mha_gradients, out)},
    {"lse", input, offsetof(mha_gradients, lse)},
    {"weights", input, offsetof(mha_gradients, weights)},
    {"q", output, offsetof(mha_gradients, q)},
    {"k", output, offsetof(mha_gradients, k)},
    {"v", output, offsetof(mha_gradients, v)},
    {"mask", output, offsetof(mha_gradients, mask)},
    {"sinks", output, offsetof(mha_gradients, sinks)},
    {0},
};

bool read_gradients(call *c, PyObject *dict, mha_gradients *gradients) {
    *gradients = (mha_gradients){};
    return read_dict(c, dict, gradient_fields, gradients);
}

static const field layer_fields[] = {
    {"x", input, offsetof(layer_arguments, io.x)},
    {"heads", integer, offsetof(layer_arguments, layer.heads)},
    {"q_weight", input, offsetof(layer_arguments, layer.query.weight)},
    {"k_weight", input, offsetof(layer_arguments, layer.key.weight)},
    {"v_weight", input, offsetof(layer_arguments, layer.value.weight)},
    {"o_weight", input, offsetof(layer_arguments, layer.output.weight)},
    {"q_bias", input, offsetof(layer_arguments, layer.query.bias)},
    {"k_bias", input, offsetof(layer_arguments, layer.key.bias)},
    {"v_bias", input, offsetof(layer_arguments, layer.value.bias)},
    {"o_bias", input, offsetof(layer_arguments, layer.output.bias)},
    {"qkv_weight", stacked_input, offsetof(layer_arguments, layer.query.weight)},
    {"qkv_bias", stacked_input, offsetof(layer_arguments, layer.query.bias)},
    {"rotary_frequencies", input, offsetof(layer_arguments, layer.rotary_frequencies)},
    {"rotary_interleaved", flag, offsetof(layer_arguments, layer.rotary_interleaved)},
    {"allow_bf16_arithmetic", flag, offsetof(layer_arguments, layer.allow_bf16_arithmetic)},
    {"key_input", input, offsetof(layer_arguments, io.key_input)},
    {"value_input", input, offsetof(layer_arguments, io.value_input)},
    {"y", saved, offsetof(layer_arguments, io.y)},
    {"positions", indices, offsetof(layer_arguments, io.positions)},
    {"cache", kv_cache, offsetof(layer_arguments, io.cache)},
    {"counts", indices, offsetof(layer_arguments, io.counts)},
    {"saved_q", saved, offsetof(layer_arguments, io.saved_q)},
    {"saved_k", saved, offsetof(layer_arguments, io.saved_k)},
    {"saved_v", saved, offsetof(layer_arguments, io.saved_v)},
    {"saved_heads", saved, offsetof(layer_arguments, io.saved_heads)},
    {0},
};

bool read_layer(call *c, PyObject *dict, layer_arguments *arguments) {
    *arguments = (layer_arguments){};
    return read_dict(c, dict, layer_fields, arguments);
}

static const field layer_gradient_fields[] = {
    {"y", input, offsetof(mha_layer_gradients, y)},
    {"lse", input, offsetof(mha_layer_gradients, lse)},
    {"weights", input, offsetof(mha_layer_gradients, weights)},
    {"x", output, offsetof(mha_layer_gradients, x)},
    {"key_input", output, offsetof(mha_layer_gradients, key_input)},
    {"value_input", output, offsetof(mha_layer_gradients, value_input)},
    {"q_weight", output, offsetof(mha_layer_gradients, query.weight)},
    {"k_weight", output, offsetof(mha_layer_gradients, key.weight)},
    {"v_weight", output, offsetof(mha_layer_gradients, value.weight)},
    {"o_weight", output, offsetof(mha_layer_gradients, output.weight)},
    {"q_bias", output, offsetof(mha_layer_gradients, query.bias)},
    {"k_bias", output, offsetof(mha_layer_gradients, key.bias)},
    {"v_bias", output, offsetof(mha_layer_gradients, value.bias)},
    {"o_bias", output, offsetof(mha_layer_gradients, output.bias)},
    {"qkv_weight", stacked_output, offsetof(mha_layer_gradients, query.weight)},
    {"qkv_bias", stacked_output, offsetof(mha_layer_gradients, query.bias)},
    {"mask", output, offsetof(mha_layer_gradients, mask)},
    {"sinks", output, offsetof(mha_layer_gradients, sinks)},
    {0},
};

bool read_layer_gradients(call *c, PyObject *dict, mha_layer_gradients *gradients) {
    *gradients = (mha_layer_gradients){};
    return read_dict(c, dict, layer_gradient_fields, gradients);
}

bool read_cache(PyObject *capsule, mha_cache **cache) {
    *cache = PyCapsule_GetPointer(capsule, CACHE_CAPSULE);
    return *cache != nullptr;
}
