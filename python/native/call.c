#include "call.h"

#include <string.h>

#include "numpy_arrays.h"
#include "torch_tensors.h"

PyObject *cache_full_error;

void call_begin(call *c, PyObject *module, bool backward) {
    c->takes_torch = torch_owns_module(module);
    c->backward = backward;
    c->gpu.function = nullptr;
    c->count = 0;
}

bool call_arguments(call *c, PyObject *const *args, Py_ssize_t given, Py_ssize_t expected) {
    if (given != expected + 1 || !c->takes_torch)
        return check_argument_count(given, expected);
    unsigned long long function, last_error, context;
    int device_type;
    if (!PyArg_Parse(args[expected], "(KKKi)", &function, &last_error, &context, &device_type))
        return false;
    /* NOLINTBEGIN(performance-no-int-to-ptr): ctypes and PyTorch give addresses as integers */
    c->gpu = (gpu_target){(void (*)(void))(uintptr_t)function,
                          (const char *(*)(void))(uintptr_t)last_error, (void *)(uintptr_t)context,
                          device_type};
    /* NOLINTEND(performance-no-int-to-ptr) */
    return true;
}

static bool has_room(const call *c, int tensors) {
    if (c->count + tensors > CALL_MAX_TENSORS)
        PyErr_SetString(PyExc_SystemError, "too many tensors in one call");
    return c->count + tensors <= CALL_MAX_TENSORS;
}

bool call_tensor(call *c, PyObject *object, const char *name, tensor_role role,
                 const mha_tensor **tensor) {
    *tensor = nullptr;
    if (object == Py_None)
        return true;
    if (role == ROLE_SAVED)
        role = c->backward ? ROLE_INPUT : ROLE_OUTPUT;

    if (!has_room(c, 1))
        return false;
    mha_tensor *slot = &c->tensors[c->count];
    PyObject *owner = nullptr;
    if (c->takes_torch && torch_is_tensor(object))
        owner = torch_describe(c, object, name, role, slot);
    else if (c->gpu.function)
        PyErr_Format(PyExc_TypeError, "%s must be a tensor on the GPU", name);
    else
        owner = numpy_describe(object, name, role, slot);
    if (!owner)
        return false;
    c->owners[c->count++] = owner;
    *tensor = slot;
    return true;
}

bool call_thirds(call *c, const mha_tensor *whole, const char *name, const mha_tensor *thirds[3]) {
    if (whole->rank == 0 || whole->shape[0] % 3 != 0) {
        PyErr_Format(PyExc_ValueError, "%s does not split into query, key and value", name);
        return false;
    }
    if (!has_room(c, 3))
        return false;
    const int64_t rows = whole->shape[0] / 3;
    const int64_t bytes = rows * whole->strides[0] * (int64_t)mha_dtype_size(whole->dtype);
    for (int i = 0; i < 3; i++) {
        mha_tensor *third = &c->tensors[c->count];
        c->owners[c->count++] = Py_NewRef(c->owners[whole - c->tensors]);
        *third = *whole;
        third->shape[0] = rows;
        if (whole->data)
            third->data = (char *)whole->data + i * bytes;
        thirds[i] = third;
    }
    return true;
}

PyObject *call_new_output(call *c, const mha_tensor *like, int64_t width,
                          const mha_tensor **tensor) {
    PyObject *owner = c->owners[like - c->tensors];
    mha_tensor wanted = *like;
    if (wanted.rank > 0)
        wanted.shape[wanted.rank - 1] = width;
    PyObject *output = c->takes_torch && torch_is_tensor(owner) ? torch_new(owner, like, &wanted)
                                                                : numpy_new(&wanted);
    if (!output)
        return nullptr;
    bool ok = call_tensor(c, output, "the result", ROLE_FRESH, tensor);
    Py_DECREF(output);
    return ok ? output : nullptr;
}

PyObject *call_end(call *c, bool ok, PyObject *result) {
    PyObject *returned = ok ? Py_NewRef(result) : nullptr;
    for (int i = 0; i < c->count; i++)
        Py_DECREF(c->owners[i]);
    return returned;
}

static PyObject *exception_for(mha_status status) {
    switch (status) {
    case MHA_INVALID:
        return PyExc_ValueError;
    case MHA_UNSUPPORTED:
        return PyExc_NotImplementedError;
    case MHA_NO_MEMORY:
        return PyExc_MemoryError;
    case MHA_CACHE_FULL:
        return cache_full_error;
    default:
        return PyExc_RuntimeError;
    }
}

bool check_status(const call *c, mha_status status) {
    if (status != MHA_OK)
        PyErr_Format(exception_for(status), "%s",
                     c && c->gpu.function ? c->gpu.last_error() : mha_last_error());
    return status == MHA_OK;
}

bool check_argument_count(Py_ssize_t given, Py_ssize_t expected) {
    if (given != expected)
        PyErr_Format(PyExc_TypeError, "expected %zd arguments, got %zd", expected, given);
    return given == expected;
}

bool check_rank(const char *name, int rank) {
    if (rank > MHA_MAX_RANK)
        PyErr_Format(PyExc_ValueError, "%s has %d axes; the limit is %d", name, rank, MHA_MAX_RANK);
    return rank <= MHA_MAX_RANK;
}

bool refuse_dtype(const char *name, PyObject *dtype) {
    const char *hint = strcmp(name, "mask") == 0
                           ? "use bool where True attends (mask != 0), or floats to add"
                           : "values are float32, bfloat16, float16 or float64, and indices int32 "
                             "or int64";
    PyErr_Format(PyExc_TypeError, "%s cannot be %S: %s", name, dtype, hint);
    return false;
}
