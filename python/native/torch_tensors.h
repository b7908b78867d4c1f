/* PyTorch tensors as mha_tensor, through DLPack's C exchange API: nothing of PyTorch is linked. */
#ifndef MULTIHEAD_PYTHON_TORCH_TENSORS_H
#define MULTIHEAD_PYTHON_TORCH_TENSORS_H

#include "call.h"

/* Returns a module with `functions` in which they take tensors, return tensors, and follow
 * torch.get_num_threads(). They know nothing of autograd. */
PyObject *torch_new_module(PyMethodDef *functions);

bool torch_owns_module(const PyObject *module);
bool torch_is_tensor(PyObject *object);
bool torch_read_threads(int32_t *threads);

/* Whether no transform, tracer, dispatch mode or autocast is at work, so that a call may bypass
 * PyTorch's dispatcher. If so, makes `c` decline the tensors that autograd must record. */
bool torch_allows_direct(call *c);

/* Returns a new reference to the tensor that `tensor` now describes. */
PyObject *torch_describe(const call *c, PyObject *object, const char *name, tensor_role role,
                         mha_tensor *tensor);

/* A new tensor like `like`, which `layout` describes, with the shape of `wanted`. */
PyObject *torch_new(PyObject *like, const mha_tensor *layout, const mha_tensor *wanted);

#endif
