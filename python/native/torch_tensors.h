/* PyTorch tensors as mha_tensor, through DLPack's C exchange API: nothing of PyTorch is linked. */
#ifndef MULTIHEAD_PYTHON_TORCH_TENSORS_H
#define MULTIHEAD_PYTHON_TORCH_TENSORS_H

#include "call.h"

/* Routes, as multihead/torch/_routes.py explains them. */
enum { ROUTE_FOREIGN = 1, ROUTE_RECORDED = 2, ROUTE_TRACED = 4, ROUTE_AUTOCAST = 8 };

/* Returns a module with both lists of functions, in which they take tensors, return tensors, and
 * follow torch.get_num_threads(). */
PyObject *torch_new_module(PyMethodDef *functions, PyMethodDef *shortcuts);

bool torch_owns_module(const PyObject *module);
bool torch_is_tensor(PyObject *object);
bool torch_read_threads(int32_t *threads);

/* Whether the library cannot read the tensor on the CPU. */
bool torch_is_foreign(PyObject *tensor);

/* These return -1 after an exception. */
int torch_route_of_modes(); /* what transforms, tracers and autocast ask for */
int torch_is_recording();
int torch_requires_grad(PyObject *object);

/* Returns a new reference to the tensor that `tensor` now describes. */
PyObject *torch_describe(const call *c, PyObject *object, const char *name, tensor_role role,
                         mha_tensor *tensor);

/* A new tensor like `like`, which `layout` describes, with the shape of `wanted`. */
PyObject *torch_new(PyObject *like, const mha_tensor *layout, const mha_tensor *wanted);

#endif
