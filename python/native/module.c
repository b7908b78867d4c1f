/* The module multihead._native: settings, queries and the life of a cache. */
#include "fields.h"
#include "numpy_arrays.h"
#include "torch_shortcuts.h"
#include "torch_tensors.h"
#include "wrappers.h"

static PyObject *none_if_ok(mha_status status) {
    return check_status(nullptr, status) ? Py_NewRef(Py_None) : nullptr;
}

static PyObject *get_isa(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(none)) {
    const char *name = mha_get_isa();
    return name ? PyUnicode_FromString(name) : none_if_ok(MHA_UNSUPPORTED);
}

static PyObject *set_isa(PyObject *Py_UNUSED(module), PyObject *argument) {
    const char *name;
    return PyArg_Parse(argument, "z:set_isa", &name) ? none_if_ok(mha_set_isa(name)) : nullptr;
}

static PyObject *available_isas(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(none)) {
    int count = 0;
    while (mha_available_isa(count))
        count++;
    PyObject *names = PyTuple_New(count);
    for (int i = 0; names && i < count; i++) {
        PyObject *name = PyUnicode_FromString(mha_available_isa(i));
        if (!name || PyTuple_SetItem(names, i, name) < 0)
            Py_CLEAR(names);
    }
    return names;
}

static PyObject *measure_peak(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *given = nullptr;
    mha_dtype dtype = MHA_F32;
    double flops = 0;
    bool ok = PyArg_ParseTuple(args, "|O:measure_peak", &given) &&
              (!given || numpy_read_dtype(given, &dtype));
    RUN_UNLOCKED(ok, nullptr, mha_measure_peak(dtype, &flops));
    return ok ? PyFloat_FromDouble(flops) : nullptr;
}

static PyObject *set_num_threads(PyObject *Py_UNUSED(module), PyObject *argument) {
    int threads = 0;
    if (argument != Py_None && !PyArg_Parse(argument, "i:set_num_threads", &threads))
        return nullptr;
    return none_if_ok(mha_set_num_threads(threads));
}

static PyObject *get_num_threads(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(none)) {
    return PyLong_FromLong(mha_get_num_threads());
}

static PyObject *release_memory(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(none)) {
    mha_release_memory();
    return Py_NewRef(Py_None);
}

static void destroy_cache(PyObject *capsule) {
    mha_cache_destroy(PyCapsule_GetPointer(capsule, CACHE_CAPSULE));
}

static PyObject *cache_create(PyObject *Py_UNUSED(module), PyObject *args) {
    long long sequences, kv_heads, dim, value_dim, capacity, page_size, pages;
    PyObject *dtype;
    if (!PyArg_ParseTuple(args, "LLLLLLLO:KVCache", &sequences, &kv_heads, &dim, &value_dim,
                          &capacity, &page_size, &pages, &dtype))
        return nullptr;
    mha_cache_config config = {.sequences = sequences,
                               .kv_heads = kv_heads,
                               .dim = dim,
                               .value_dim = value_dim,
                               .capacity = capacity,
                               .page_size = page_size,
                               .pages = pages};
    mha_cache *cache = nullptr;
    bool ok = numpy_read_dtype(dtype, &config.dtype);
    RUN_UNLOCKED(ok, nullptr, mha_cache_create(&config, &cache));
    PyObject *capsule = ok ? PyCapsule_New(cache, CACHE_CAPSULE, destroy_cache) : nullptr;
    if (ok && !capsule)
        mha_cache_destroy(cache);
    return capsule;
}

static PyObject *cache_view(PyObject *Py_UNUSED(module), PyObject *capsule) {
    mha_cache *cache;
    if (!read_cache(capsule, &cache))
        return nullptr;
    const mha_cache_contents *contents = mha_cache_view(cache);
    const mha_tensor *parts[] = {&contents->k,        &contents->v,           &contents->k_scales,
                                 &contents->v_scales, &contents->block_table, &contents->lengths};
    const Py_ssize_t count = sizeof parts / sizeof parts[0];
    PyObject *views = PyTuple_New(count);
    for (Py_ssize_t i = 0; views && i < count; i++) {
        bool is_scales = parts[i] == &contents->k_scales || parts[i] == &contents->v_scales;
        PyObject *view =
            is_scales && !parts[i]->data ? Py_NewRef(Py_None) : numpy_view(parts[i], capsule);
        if (!view || PyTuple_SetItem(views, i, view) < 0)
            Py_CLEAR(views);
    }
    return views;
}

static PyObject *for_torch(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(none)) {
    return torch_new_module(tensor_functions, torch_shortcuts);
}

static PyMethodDef functions[] = {
    {"get_isa", get_isa, METH_NOARGS,
     "get_isa()\n--\n\nThe kernel set in use: the CPU's best, unless MHA_ISA names another."},
    {"set_isa", set_isa, METH_O,
     "set_isa(name, /)\n--\n\nSwitches kernel set for the process. None restores the default."},
    {"available_isas", available_isas, METH_NOARGS,
     "available_isas()\n--\n\nThe kernel sets that this CPU runs, best first."},
    {"measure_peak", measure_peak, METH_VARARGS,
     "measure_peak(dtype='float32', /)\n--\n\n"
     "Measures, in about 20 ms, the FLOP/s of the multiply-add that `dtype` runs on."},
    {"set_num_threads", set_num_threads, METH_O,
     "set_num_threads(threads, /)\n--\n\n"
     "Sets the threads for calls on NumPy arrays. None or 0 restores the default:\n"
     "MHA_NUM_THREADS, OMP_NUM_THREADS, or else the cores that the process may use."},
    {"get_num_threads", get_num_threads, METH_NOARGS,
     "get_num_threads()\n--\n\nThe most threads that a call on NumPy arrays uses."},
    {"release_memory", release_memory, METH_NOARGS,
     "release_memory()\n--\n\nFrees the working memory that the calling thread keeps."},
    {"cache_create", cache_create, METH_VARARGS, nullptr},
    {"cache_view", cache_view, METH_O, nullptr},
    {"for_torch", for_torch, METH_NOARGS, nullptr},
    {0},
};

static PyModuleDef definition = {
    .m_base = PyModuleDef_HEAD_INIT,
    .m_name = "multihead._native",
    .m_size = -1,
    .m_methods = functions,
};

PyMODINIT_FUNC PyInit__native() {
    if (!numpy_import())
        return nullptr;
    cache_full_error = PyErr_NewExceptionWithDoc(
        "multihead.CacheFullError", "The tokens do not fit in the cache, which is unchanged.",
        PyExc_ValueError, nullptr);
    PyObject *module = cache_full_error ? PyModule_Create(&definition) : nullptr;
    if (module && (PyModule_AddFunctions(module, tensor_functions) < 0 ||
                   PyModule_AddObjectRef(module, "CacheFullError", cache_full_error) < 0 ||
                   PyModule_AddStringConstant(module, "__version__", MHA_VERSION) < 0))
        Py_CLEAR(module);
    return module;
}
