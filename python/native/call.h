/* One call from Python into the library: the descriptors made for it, and its outcome.
 *
 * Throughout the extension, a function that returns false or null has set a Python exception. */
#ifndef MULTIHEAD_PYTHON_CALL_H
#define MULTIHEAD_PYTHON_CALL_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <multihead.h>

/* More than the tables in fields.c can name for the largest call, the layer's backward. */
constexpr int CALL_MAX_TENSORS = 96;

typedef enum tensor_role {
    ROLE_INPUT,   /* copied if the library cannot read it where it lies */
    ROLE_INDICES, /* an input that may have any integer dtype */
    ROLE_OUTPUT,  /* never copied */
    ROLE_FRESH,   /* an output that the extension has just allocated */
    ROLE_SAVED,   /* an output of forward and an input of backward */
} tensor_role;

/* A function of the GPU library, which takes the arguments of its CPU twin and then a context. */
typedef struct gpu_target {
    void (*function)(); /* null: the call runs on the CPU */
    const char *(*last_error)(void);
    void *context;
    int device_type; /* DLPack's, of every tensor */
} gpu_target;

typedef struct call {
    bool takes_torch; /* made through multihead.torch */
    bool backward;
    gpu_target gpu;
    int count;
    mha_tensor tensors[CALL_MAX_TENSORS];
    PyObject *owners[CALL_MAX_TENSORS]; /* each keeps its tensor's memory alive */
} call;

extern PyObject *cache_full_error;

/* `module` is the one that the Python function belongs to. */
void call_begin(call *c, PyObject *module, bool backward);

/* Checks the number of arguments. One more may follow them, to send the call to the GPU: a tuple
 * of the fields of a gpu_target, as integers. */
bool call_arguments(call *c, PyObject *const *args, Py_ssize_t given, Py_ssize_t expected);

/* Describes an array, a tensor or a list. None gives a null descriptor. */
bool call_tensor(call *c, PyObject *object, const char *name, tensor_role role,
                 const mha_tensor **tensor);

static inline bool call_input(call *c, PyObject *object, const char *name,
                              const mha_tensor **tensor) {
    return call_tensor(c, object, name, ROLE_INPUT, tensor);
}

/* Describes the three equal parts of the first axis of `whole`, which the call has described. */
bool call_thirds(call *c, const mha_tensor *whole, const char *name, const mha_tensor *thirds[3]);

/* Allocates an output of the kind, dtype and shape of `like`, but with `width` in its last axis.
 * Returns a reference that the call owns. */
PyObject *call_new_output(call *c, const mha_tensor *like, int64_t width,
                          const mha_tensor **tensor);

/* Drops the call's references. Returns `result` as a new reference if `ok`, and null if not. */
PyObject *call_end(call *c, bool ok, PyObject *result);

/* Turns a failure into the Python exception for it. `c` may be null. */
bool check_status(const call *c, mha_status status);

bool check_argument_count(Py_ssize_t given, Py_ssize_t expected);
bool check_rank(const char *name, int rank);
bool refuse_dtype(const char *name, PyObject *dtype);

#define FAST_FUNCTION(name) {#name, (PyCFunction)(void (*)(void))(name), METH_FASTCALL, nullptr}

/* Evaluates a library call without the GIL, and sets `ok`. Does nothing if `ok` is false. */
#define RUN_UNLOCKED(ok, c, library_call)                                                          \
    do {                                                                                           \
        if (ok) {                                                                                  \
            PyThreadState *thread = PyEval_SaveThread();                                           \
            mha_status status = (library_call);                                                    \
            PyEval_RestoreThread(thread);                                                          \
            (ok) = check_status(c, status);                                                        \
        }                                                                                          \
    } while (0)

#endif
