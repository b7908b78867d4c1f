/* The tokens whose keys and values some query sees. Padding needs no projection for the others. */
#ifndef MHA_LAYER_USED_KEYS_H
#define MHA_LAYER_USED_KEYS_H

#include "cpu/panel.h"

/* Lists their rows, numbered through the whole batch, and returns how many there are. Returns -1
 * if all should be projected. */
int64_t mha_list_used_keys(int64_t *rows, const mha_pass *pass);

#endif
