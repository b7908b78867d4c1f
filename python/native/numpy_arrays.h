/* NumPy arrays as mha_tensor. The only part of the extension that uses NumPy's C API. */
#ifndef MULTIHEAD_PYTHON_NUMPY_ARRAYS_H
#define MULTIHEAD_PYTHON_NUMPY_ARRAYS_H

#include "call.h"

bool numpy_import();

/* Returns a new reference to the array that `tensor` now describes. */
PyObject *numpy_describe(PyObject *object, const char *name, tensor_role role, mha_tensor *tensor);

/* A new array with the dtype and shape of `wanted`. */
PyObject *numpy_new(const mha_tensor *wanted);

/* A read-only array on memory that `owner` keeps alive. */
PyObject *numpy_view(const mha_tensor *tensor, PyObject *owner);

/* Reads whatever numpy.dtype() takes, and "bfloat16". */
bool numpy_read_dtype(PyObject *object, mha_dtype *dtype);

#endif
