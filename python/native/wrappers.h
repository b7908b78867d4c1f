/* The functions of multihead.h that take tensors, for Python. _native.pyi has their signatures. */
#ifndef MULTIHEAD_PYTHON_WRAPPERS_H
#define MULTIHEAD_PYTHON_WRAPPERS_H

#include "call.h"

extern PyMethodDef tensor_functions[];

#endif
