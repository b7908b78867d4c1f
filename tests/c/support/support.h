/* Everything that a test file needs. */
#ifndef MHA_TESTS_SUPPORT_H
#define MHA_TESTS_SUPPORT_H

#include "check.h"
#include "compare.h"
#include "hooks.h"
#include "layers.h"
#include "problem.h"
#include "random.h"
#include "tensors.h"
#include "verify.h"

#include <reference.h>

#include <math.h>

#endif
