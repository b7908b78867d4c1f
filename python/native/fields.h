/* Python dicts as the structs of multihead.h. A None leaves its field at the default. */
#ifndef MULTIHEAD_PYTHON_FIELDS_H
#define MULTIHEAD_PYTHON_FIELDS_H

#include "call.h"

/* mha_options, and what its pointers to plain values point to. */
typedef struct stored_options {
    mha_options options;
    mha_window window;
    int64_t q_offset;
    double scale;
    bool has_seed;
    mha_statistics statistics;
} stored_options;

/* The arguments of a layer call, which come in one dict. */
typedef struct layer_arguments {
    mha_layer layer;
    mha_layer_io io;
} layer_arguments;

#define CACHE_CAPSULE "multihead.cache"

bool read_options(call *c, PyObject *dict, stored_options *stored);
bool read_gradients(call *c, PyObject *dict, mha_gradients *gradients);
bool read_layer(call *c, PyObject *dict, layer_arguments *arguments);
bool read_layer_gradients(call *c, PyObject *dict, mha_layer_gradients *gradients);
bool read_cache(PyObject *capsule, mha_cache **cache);

#endif
