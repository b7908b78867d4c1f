#include "torch_tensors.h"

#include <sys/mman.h>
#include <unistd.h>

#include "dlpack.h"

/* Functions of torch._C that tell of a mode, and the route for the first one that is on. */
static struct {
    const char *name;
    int route;
    PyObject *function;
} modes[] = {
    {"_are_functorch_transforms_active", ROUTE_FOREIGN, nullptr},
    {"_is_tracing", ROUTE_FOREIGN,
     nullptr}, /* TorchScript's traces run where this package is not */
    {"_len_torch_dispatch_stack", ROUTE_TRACED, nullptr},
    {"_is_any_autocast_enabled", ROUTE_AUTOCAST, nullptr},
};
#define MODE_COUNT (sizeof modes / sizeof *modes)

static struct {
    PyObject *module; /* ours, not PyTorch's */
    const dlpack_exchange *exchange;
    PyObject *tensor_type, *parameter_type, *forward_ad;
    PyObject *empty_like, *get_num_threads, *is_grad_enabled, *is_neg;
    PyObject *requires_grad_name, *forward_level_name;
} torch;

bool torch_owns_module(const PyObject *module) {
    return module == torch.module;
}

static bool is_plain_type(PyObject *object) {
    PyObject *type = (PyObject *)Py_TYPE(object);
    return type == torch.tensor_type || type == torch.parameter_type;
}

bool torch_is_tensor(PyObject *object) {
    return PyObject_TypeCheck(object, (PyTypeObject *)torch.tensor_type);
}

bool torch_read_threads(int32_t *threads) {
    PyObject *number = PyObject_CallNoArgs(torch.get_num_threads);
    if (!number)
        return false;
    long count = PyLong_AsLong(number);
    Py_DECREF(number);
    *threads = (int32_t)(count < MHA_MAX_THREADS ? count : MHA_MAX_THREADS);
    return count >= 0;
}

/* Takes over the reference. Returns 1, 0, or -1 after an exception. */
static int truth_of(PyObject *result) {
    int truth = result ? PyObject_IsTrue(result) : -1;
    Py_XDECREF(result);
    return truth;
}

int torch_requires_grad(PyObject *object) {
    return truth_of(PyObject_GetAttr(object, torch.requires_grad_name));
}

static bool is_in_host_memory(const dlpack_tensor *view) {
    return view->device_type == DLPACK_CPU || view->device_type == DLPACK_PINNED;
}

static bool find_dtype(const dlpack_tensor *view, mha_dtype *dtype) {
    static const struct {
        uint8_t code, bits;
    } types[] = {
        [MHA_F32] = {DLPACK_FLOAT, 32}, [MHA_BF16] = {DLPACK_BFLOAT, 16},
        [MHA_F16] = {DLPACK_FLOAT, 16}, [MHA_F64] = {DLPACK_FLOAT, 64},
        [MHA_BOOL] = {DLPACK_BOOL, 8},  [MHA_I8] = {DLPACK_INT, 8},
        [MHA_I32] = {DLPACK_INT, 32},   [MHA_I64] = {DLPACK_INT, 64},
    };
    for (size_t i = 0; i < sizeof types / sizeof *types; i++) {
        if (types[i].code == view->type_code && types[i].bits == view->type_bits) {
            *dtype = (mha_dtype)i;
            return true;
        }
    }
    return false;
}

/* Names the method that gives a tensor whose memory holds its values in a form that the library
 * reads, or sets null if this one does. DLPack shows neither a lazy negation nor lazy zeros. */
static bool find_repair(PyObject *object, const dlpack_tensor *view, tensor_role role,
                        const char **method) {
    int lazy = truth_of(PyObject_CallFunctionObjArgs(torch.is_neg, object, nullptr));
    if (lazy == 0 && !view->data)
        lazy = truth_of(PyObject_CallMethod(object, "_is_zerotensor", nullptr));
    bool odd_integers =
        view->type_code == DLPACK_UINT || (view->type_code == DLPACK_INT && view->type_bits < 32);
    *method = lazy == 1 ? "clone" : role == ROLE_INDICES && odd_integers ? "long" : nullptr;
    return lazy >= 0;
}

static bool fill(PyObject *object, const dlpack_tensor *view, const char *name,
                 const gpu_target *gpu, mha_tensor *tensor) {
    const bool on_gpu = gpu->function != nullptr;
    if (on_gpu ? view->device_type != gpu->device_type : !is_in_host_memory(view)) {
        PyErr_Format(PyExc_ValueError, "%s is not on the %s", name, on_gpu ? "GPU" : "CPU");
        return false;
    }
    *tensor = (mha_tensor){.rank = view->rank};
    if (view->data)
        tensor->data = (char *)view->data + view->byte_offset;
    if (!find_dtype(view, &tensor->dtype)) {
        PyObject *dtype = PyObject_GetAttrString(object, "dtype");
        if (dtype)
            refuse_dtype(name, dtype);
        Py_XDECREF(dtype);
        return false;
    }
    if (!check_rank(name, view->rank))
        return false;
    for (int axis = 0; axis < view->rank; axis++) {
        tensor->shape[axis] = view->shape[axis];
        tensor->strides[axis] = view->strides[axis];
    }
    return true;
}

constexpr size_t HUGE_PAGES_FROM = 4UL * 1024 * 1024; /* bytes */

/* Taking a fresh result's pages one by one can cost more than computing it. NumPy gives the same
 * advice for its arrays; PyTorch does not. */
static void advise_huge_pages(const mha_tensor *output) {
#ifdef MADV_HUGEPAGE
    size_t bytes = mha_dtype_size(output->dtype);
    for (int axis = 0; axis < output->rank; axis++)
        bytes *= (size_t)output->shape[axis];
    if (bytes >= HUGE_PAGES_FROM && output->data) {
        size_t before = (uintptr_t)output->data % (size_t)sysconf(_SC_PAGESIZE);
        (void)madvise((char *)output->data - before, before + bytes, MADV_HUGEPAGE);
    }
#else
    (void)output;
#endif
}

PyObject *torch_describe(const call *c, PyObject *object, const char *name, tensor_role role,
                         mha_tensor *tensor) {
    if (!is_plain_type(object))
        return PyErr_Format(PyExc_TypeError, "%s is a %R, whose memory may not hold its values",
                            name, Py_TYPE(object));
    dlpack_tensor view;
    const char *repair = nullptr;
    if (torch.exchange->borrow(object, &view) != 0 ||
        (role != ROLE_FRESH && !find_repair(object, &view, role, &repair)))
        return nullptr;
    if (repair && role == ROLE_OUTPUT)
        return PyErr_Format(PyExc_ValueError, "%s is a lazy view and cannot be written", name);

    PyObject *owner = repair ? PyObject_CallMethod(object, repair, nullptr) : Py_NewRef(object);
    bool ok = owner && (!repair || torch.exchange->borrow(owner, &view) == 0) &&
              fill(owner, &view, name, &c->gpu, tensor);
    if (!ok)
        Py_CLEAR(owner);
    else if ((role == ROLE_OUTPUT || role == ROLE_FRESH) && !c->gpu.function)
        advise_huge_pages(tensor);
    return owner;
}

PyObject *torch_new(PyObject *like, const mha_tensor *layout, const mha_tensor *wanted) {
    /* Keeping the order of the axes in memory saves the caller a copy when it joins the heads. */
    int last = wanted->rank - 1;
    if (last >= 0 && wanted->shape[last] == layout->shape[last] && layout->strides[last] == 1)
        return PyObject_CallFunctionObjArgs(torch.empty_like, like, nullptr);

    PyObject *shape = PyTuple_New(wanted->rank);
    for (int axis = 0; shape && axis < wanted->rank; axis++) {
        PyObject *size = PyLong_FromLongLong(wanted->shape[axis]);
        if (!size || PyTuple_SetItem(shape, axis, size) < 0)
            Py_CLEAR(shape);
    }
    return shape ? PyObject_CallMethod(like, "new_empty", "(N)", shape) : nullptr;
}

int torch_is_recording() {
    return truth_of(PyObject_CallNoArgs(torch.is_grad_enabled));
}

int torch_route_of_modes() {
    PyObject *level = PyObject_GetAttr(torch.forward_ad, torch.forward_level_name);
    if (!level)
        return -1;
    bool in_forward_mode = PyLong_AsLong(level) >= 0;
    Py_DECREF(level);
    if (in_forward_mode)
        return ROUTE_FOREIGN;
    for (size_t i = 0; i < MODE_COUNT; i++) {
        int on = truth_of(PyObject_CallNoArgs(modes[i].function));
        if (on != 0)
            return on < 0 ? -1 : modes[i].route;
    }
    return 0;
}

bool torch_is_foreign(PyObject *tensor) {
    dlpack_tensor view;
    if (is_plain_type(tensor) && torch.exchange->borrow(tensor, &view) == 0)
        return !is_in_host_memory(&view);
    PyErr_Clear(); /* sparse, nested, meta and batched tensors have no memory to borrow */
    return true;
}

static bool find_exchange() {
    PyObject *capsule = PyObject_GetAttrString(torch.tensor_type, "__dlpack_c_exchange_api__");
    torch.exchange = capsule ? PyCapsule_GetPointer(capsule, "dlpack_exchange_api") : nullptr;
    Py_XDECREF(capsule);
    if (torch.exchange && torch.exchange->major == DLPACK_MAJOR && torch.exchange->borrow)
        return true;
    PyErr_SetString(PyExc_ImportError,
                    "multihead.torch needs DLPack's C exchange API, version 1: PyTorch 2.10 on");
    return false;
}

static bool keep(PyObject **kept, const char *module_name, const char *name) {
    PyObject *module = PyImport_ImportModule(module_name);
    *kept = module ? PyObject_GetAttrString(module, name) : nullptr;
    Py_XDECREF(module);
    return *kept != nullptr;
}

PyObject *torch_new_module(PyMethodDef *functions, PyMethodDef *shortcuts) {
    if (torch.module)
        return Py_NewRef(torch.module);
    torch.requires_grad_name = PyUnicode_InternFromString("requires_grad");
    torch.forward_level_name = PyUnicode_InternFromString("_current_level");
    bool ok = torch.requires_grad_name && torch.forward_level_name &&
              keep(&torch.tensor_type, "torch", "Tensor") &&
              keep(&torch.parameter_type, "torch.nn", "Parameter") &&
              keep(&torch.forward_ad, "torch.autograd", "forward_ad") &&
              keep(&torch.empty_like, "torch", "empty_like") &&
              keep(&torch.get_num_threads, "torch", "get_num_threads") &&
              keep(&torch.is_grad_enabled, "torch", "is_grad_enabled") && find_exchange();
    for (size_t i = 0; ok && i < MODE_COUNT; i++)
        ok = keep(&modes[i].function, "torch._C", modes[i].name);
    torch.is_neg = ok ? PyObject_GetAttrString(torch.tensor_type, "is_neg") : nullptr;

    PyObject *module = torch.is_neg ? PyModule_New("multihead._native.torch") : nullptr;
    if (module && (PyModule_AddFunctions(module, functions) < 0 ||
                   PyModule_AddFunctions(module, shortcuts) < 0))
        Py_CLEAR(module);
    torch.module = Py_XNewRef(module);
    return module;
}
