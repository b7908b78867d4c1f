#include "numpy_arrays.h"

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#include <numpy/arrayobject.h>

bool numpy_import() {
    return PyArray_ImportNumPyAPI() == 0;
}

static PyTypeObject *bfloat16_type; /* null until it is first met */

/* Goes by name, so that ml_dtypes is imported only by those who use it. */
static bool is_bfloat16(const PyArray_Descr *descr) {
    if (descr->typeobj == bfloat16_type)
        return true;
    PyObject *name = PyType_GetName(descr->typeobj);
    if (name && PyUnicode_CompareWithASCIIString(name, "bfloat16") == 0)
        bfloat16_type = (PyTypeObject *)Py_NewRef((PyObject *)descr->typeobj);
    Py_XDECREF(name);
    return descr->typeobj == bfloat16_type;
}

static bool find_dtype(PyArray_Descr *descr, mha_dtype *dtype) {
    npy_intp size = PyDataType_ELSIZE(descr);
    if (descr->type_num == NPY_FLOAT32)
        *dtype = MHA_F32;
    else if (descr->type_num == NPY_FLOAT16)
        *dtype = MHA_F16;
    else if (descr->type_num == NPY_FLOAT64)
        *dtype = MHA_F64;
    else if (descr->type_num == NPY_BOOL)
        *dtype = MHA_BOOL;
    else if (PyTypeNum_ISSIGNED(descr->type_num) && size != 2)
        *dtype = size == 1 ? MHA_I8 : size == 4 ? MHA_I32 : MHA_I64;
    else if (size == 2 && is_bfloat16(descr))
        *dtype = MHA_BF16;
    else
        return false;
    return true;
}

/* The library counts strides in elements, and reads its own byte order only. */
static bool has_native_layout(PyArrayObject *array) {
    npy_intp size = PyArray_ITEMSIZE(array);
    for (int axis = 0; axis < PyArray_NDIM(array); axis++)
        if (PyArray_DIM(array, axis) > 1 && size > 0 && PyArray_STRIDE(array, axis) % size != 0)
            return false;
    return PyArray_ISNOTSWAPPED(array);
}

/* Takes over both references. */
static PyArrayObject *cast(PyArrayObject *array, PyArray_Descr *descr) {
    PyObject *copy = descr ? PyArray_CastToType(array, descr, 0) : nullptr;
    Py_DECREF(array);
    return (PyArrayObject *)copy;
}

static PyArrayObject *as_input(PyObject *object, tensor_role role) {
    PyArrayObject *array =
        (PyArrayObject *)(PyArray_Check(object) ? Py_NewRef(object) : PyArray_FROM_O(object));
    if (!array)
        return nullptr;
    /* An empty list becomes an array of floats. */
    if (role == ROLE_INDICES && (PyArray_ISINTEGER(array) || PyArray_SIZE(array) == 0) &&
        PyArray_TYPE(array) != NPY_INT32 && PyArray_TYPE(array) != NPY_INT64)
        return cast(array, PyArray_DescrFromType(NPY_INT64));
    if (!has_native_layout(array))
        return cast(array, PyArray_DescrNewByteorder(PyArray_DESCR(array), NPY_NATIVE));
    return array;
}

static PyArrayObject *as_output(PyObject *object, const char *name) {
    PyArrayObject *array = (PyArrayObject *)object;
    if (!PyArray_Check(object))
        PyErr_Format(PyExc_TypeError, "%s must be a NumPy array, not %R", name, Py_TYPE(object));
    else if (!PyArray_ISWRITEABLE(array))
        PyErr_Format(PyExc_ValueError, "%s is read-only", name);
    else if (!has_native_layout(array))
        PyErr_Format(PyExc_ValueError, "%s must have native byte order and whole-element strides",
                     name);
    else
        return (PyArrayObject *)Py_NewRef(object);
    return nullptr;
}

static bool fill(PyArrayObject *array, const char *name, mha_tensor *tensor) {
    *tensor = (mha_tensor){.data = PyArray_DATA(array), .rank = PyArray_NDIM(array)};
    if (!find_dtype(PyArray_DESCR(array), &tensor->dtype))
        return refuse_dtype(name, (PyObject *)PyArray_DESCR(array));
    if (!check_rank(name, tensor->rank))
        return false;
    for (int axis = 0; axis < tensor->rank; axis++) {
        tensor->shape[axis] = PyArray_DIM(array, axis);
        tensor->strides[axis] = PyArray_STRIDE(array, axis) / PyArray_ITEMSIZE(array);
    }
    return true;
}

PyObject *numpy_describe(PyObject *object, const char *name, tensor_role role, mha_tensor *tensor) {
    PyArrayObject *array = role == ROLE_OUTPUT ? as_output(object, name) : as_input(object, role);
    if (array && !fill(array, name, tensor))
        Py_CLEAR(array);
    return (PyObject *)array;
}

static PyArray_Descr *descr_of(mha_dtype dtype) {
    static const int type_numbers[] = {
        [MHA_F32] = NPY_FLOAT32, [MHA_F16] = NPY_FLOAT16, [MHA_F64] = NPY_FLOAT64,
        [MHA_BOOL] = NPY_BOOL,   [MHA_I8] = NPY_INT8,     [MHA_I32] = NPY_INT32,
        [MHA_I64] = NPY_INT64,
    };
    if (dtype != MHA_BF16)
        return PyArray_DescrFromType(type_numbers[dtype]);

    if (!bfloat16_type) {
        PyObject *module = PyImport_ImportModule("ml_dtypes");
        bfloat16_type =
            module ? (PyTypeObject *)PyObject_GetAttrString(module, "bfloat16") : nullptr;
        Py_XDECREF(module);
    }
    return bfloat16_type ? PyArray_DescrFromTypeObject((PyObject *)bfloat16_type) : nullptr;
}

PyObject *numpy_new(const mha_tensor *wanted) {
    npy_intp shape[MHA_MAX_RANK];
    for (int axis = 0; axis < wanted->rank; axis++)
        shape[axis] = wanted->shape[axis];
    PyArray_Descr *descr = descr_of(wanted->dtype);
    return descr ? PyArray_Empty(wanted->rank, shape, descr, 0) : nullptr;
}

PyObject *numpy_view(const mha_tensor *tensor, PyObject *owner) {
    PyArray_Descr *descr = descr_of(tensor->dtype);
    if (!descr)
        return nullptr;
    npy_intp shape[MHA_MAX_RANK], strides[MHA_MAX_RANK];
    for (int axis = 0; axis < tensor->rank; axis++) {
        shape[axis] = tensor->shape[axis];
        strides[axis] = tensor->strides[axis] * (npy_intp)mha_dtype_size(tensor->dtype);
    }
    PyObject *view = PyArray_NewFromDescr(&PyArray_Type, descr, tensor->rank, shape, strides,
                                          tensor->data, 0, nullptr);
    if (view && PyArray_SetBaseObject((PyArrayObject *)view, Py_NewRef(owner)) < 0)
        Py_CLEAR(view);
    return view;
}

bool numpy_read_dtype(PyObject *object, mha_dtype *dtype) {
    if (PyUnicode_Check(object) && PyUnicode_CompareWithASCIIString(object, "bfloat16") == 0) {
        *dtype = MHA_BF16;
        return true;
    }
    PyArray_Descr *descr = nullptr;
    if (!PyArray_DescrConverter(object, &descr))
        return false;
    bool ok = find_dtype(descr, dtype) || refuse_dtype("dtype", (PyObject *)descr);
    Py_DECREF(descr);
    return ok;
}
