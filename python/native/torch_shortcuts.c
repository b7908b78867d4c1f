#include "torch_shortcuts.h"

#include "fields.h"
#include "numpy_arrays.h"
#include "torch_tensors.h"

typedef const mha_tensor *tensor;

/* (*values) -> the route for the tensors among them. Python finishes it for ROUTE_TRACED. */
static PyObject *route(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    int found = torch_route_of_modes();
    int recording = found < 0 ? -1 : torch_is_recording();
    if (recording < 0)
        return nullptr;
    if (found == ROUTE_FOREIGN || found == ROUTE_TRACED)
        return PyLong_FromLong(found);
    int recorded = 0;
    for (Py_ssize_t i = 0; i < count && recorded >= 0; i++) {
        if (!torch_is_tensor(args[i]))
            continue;
        if (torch_is_foreign(args[i]))
            return PyLong_FromLong(ROUTE_FOREIGN);
        if (recording && !recorded)
            recorded = torch_requires_grad(args[i]);
    }
    return recorded < 0 ? nullptr : PyLong_FromLong(found + (recorded ? ROUTE_RECORDED : 0));
}

/* A shortcut gives up on whatever is unusual, bad arguments too: Python's general way then
 * computes the call or reports the fault. Takes over the reference to `result`. */
static PyObject *finish_or_give_up(call *c, PyObject *result) {
    call_end(c, false, nullptr);
    if (!result && PyErr_ExceptionMatches(PyExc_Exception))
        PyErr_Clear();
    return result || PyErr_Occurred() ? result : Py_NewRef(Py_NotImplemented);
}

static bool read_operands(call *c, PyObject *const *args, tensor qkv[3]) {
    for (int i = 0; i < 3; i++)
        if (!torch_is_tensor(args[i]) || !call_input(c, args[i], "an operand", &qkv[i]) ||
            qkv[i]->rank < 2 || qkv[i]->rank != qkv[0]->rank)
            return false;
    return true;
}

/* PyTorch lets heads share keys only if asked to, or by broadcasting one head. */
static bool has_ungrouped_heads(tensor q, tensor k) {
    int heads = q->rank - 3;
    return heads < 0 || k->shape[heads] == q->shape[heads] || k->shape[heads] == 1;
}

static bool has_equal_batches(const tensor qkv[3]) {
    for (int axis = 0; axis < qkv[0]->rank - 2; axis++) {
        bool is_heads = axis == qkv[0]->rank - 3;
        if (qkv[1]->shape[axis] != qkv[2]->shape[axis] ||
            (!is_heads && qkv[1]->shape[axis] != qkv[0]->shape[axis]))
            return false;
    }
    return true;
}

static bool options_need_no_gradient(PyObject *options) {
    PyObject *value;
    for (Py_ssize_t position = 0; PyDict_Next(options, &position, nullptr, &value);)
        if (torch_is_tensor(value) && torch_requires_grad(value) != 0)
            return false;
    return true;
}

/* The normalizer is a NumPy array, which takes a tenth of the time to make. */
static bool add_normalizer(call *c, tensor q, tensor *normalizer) {
    mha_tensor wanted = *q;
    wanted.dtype = q->dtype == MHA_F64 ? MHA_F64 : MHA_F32;
    wanted.shape[q->rank - 1] = 2;
    PyObject *array = numpy_new(&wanted);
    bool ok = array && call_tensor(c, array, "normalizer", ROLE_OUTPUT, normalizer);
    Py_XDECREF(array);
    return ok;
}

/* Everything that the call has described after q, k and v, last first. */
static PyObject *tuple_for_backward(const call *c) {
    PyObject *kept = PyTuple_New(c->count - 3);
    for (int i = 0; kept && i < c->count - 3; i++)
        PyTuple_SetItem(kept, i, Py_NewRef(c->owners[c->count - 1 - i]));
    return kept;
}

/* Autograd notices a change between forward and backward only in a tensor. */
static bool has_only_tensors(const call *c) {
    for (int i = 0; i < c->count; i++)
        if (!torch_is_tensor(c->owners[i]))
            return false;
    return true;
}

/* (q, k, v, options, grouped) -> out or, if q, k or v requires a gradient, the tuple
 * (normalizer, out, *tensors among the options). */
static PyObject *try_attention(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    call c;
    call_begin(&c, module, false);
    tensor qkv[3], out;
    stored_options s;
    int recording = count == 5 && torch_route_of_modes() == 0 ? torch_is_recording() : -1;
    if (recording < 0 || !read_operands(&c, args, qkv) ||
        !(args[4] == Py_True || has_ungrouped_heads(qkv[0], qkv[1])) ||
        (recording && !options_need_no_gradient(args[3])) || !read_options(&c, args[3], &s))
        return finish_or_give_up(&c, nullptr);

    int trains = 0;
    for (int i = 0; i < 3 && recording && !trains; i++)
        trains = torch_requires_grad(args[i]);
    if (trains < 0 || (trains && !(has_equal_batches(qkv) && has_only_tensors(&c))))
        return finish_or_give_up(&c, nullptr);

    PyObject *result = call_new_output(&c, qkv[0], qkv[2]->shape[qkv[2]->rank - 1], &out);
    bool ok = result && (!trains || add_normalizer(&c, qkv[0], &s.options.normalizer));
    RUN_UNLOCKED(ok, &c, mha_attention(qkv[0], qkv[1], qkv[2], out, &s.options));
    if (!ok)
        return finish_or_give_up(&c, nullptr);
    return finish_or_give_up(&c, trains ? tuple_for_backward(&c) : Py_NewRef(result));
}

/* (q, k, v, out, options, normalizer, grad_out, needs) -> the gradients of q, k and v, for a call
 * that try_attention() took. `needs` begins with three booleans; a False gives None. */
static PyObject *try_backward(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    call c;
    call_begin(&c, module, true);
    tensor qkv[3], out;
    stored_options s;
    mha_gradients gradients = {};
    bool ok = count == 8 && torch_route_of_modes() == 0 && torch_is_recording() == 0 &&
              read_operands(&c, args, qkv) && call_input(&c, args[3], "out", &out) &&
              read_options(&c, args[4], &s) &&
              call_input(&c, args[5], "normalizer", &s.options.normalizer) &&
              call_input(&c, args[6], "the gradient of out", &gradients.out);

    tensor *wanted[3] = {&gradients.q, &gradients.k, &gradients.v};
    PyObject *found[3] = {Py_None, Py_None, Py_None};
    for (int i = 0; ok && i < 3; i++) {
        PyObject *needed = PyTuple_GetItem(args[7], i);
        if (needed == Py_True)
            found[i] = call_new_output(&c, qkv[i], qkv[i]->shape[qkv[i]->rank - 1], wanted[i]);
        ok = needed && found[i];
    }
    RUN_UNLOCKED(ok, &c,
                 mha_attention_backward(qkv[0], qkv[1], qkv[2], out, &s.options, &gradients));
    return finish_or_give_up(&c, ok ? PyTuple_Pack(3, found[0], found[1], found[2]) : nullptr);
}

PyMethodDef torch_shortcuts[] = {
    FAST_FUNCTION(route),
    FAST_FUNCTION(try_attention),
    FAST_FUNCTION(try_backward),
    {0},
};
