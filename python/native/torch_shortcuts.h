/* Whole decisions and calls of multihead.torch that would take too long in Python. */
#ifndef MULTIHEAD_PYTHON_TORCH_SHORTCUTS_H
#define MULTIHEAD_PYTHON_TORCH_SHORTCUTS_H

#include "call.h"

extern PyMethodDef torch_shortcuts[];

#endif
