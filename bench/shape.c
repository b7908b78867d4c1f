/* Reads a workload's description and counts the work in it. */
#include "bench.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

constexpr int MAX_LINE = 256;

static const char *const op_names[] = {"forward",        "backward", "layer",
                                       "layer-backward", "step",     nullptr};
static const char *const mask_names[] = {"none",    "causal",       "local",  "lengths",
                                         "padding", "dense-causal", "window", "documents",
                                         "random",  "bias",         nullptr};
static const char *const layout_names[] = {"heads-first", "tokens-first", nullptr};
static const char *const option_names[] = {"plain", "softcap", "alibi", "sinks", nullptr};
static const char *const dtype_names[] = {"f32", "bf16", "f16", "f64", nullptr};

static int choose(const char *word, const char *const *names) {
    for (int i = 0; names[i]; i++)
        if (strcmp(word, names[i]) == 0)
            return i;
    fail("unknown op, mask, layout, option or dtype", word);
}

/* Cuts the next comma-separated field off `*rest`. Without a default it must be there. */
static char *next_field(char **rest, char *default_value) {
    char *field = strsep(rest, ",\r\n");
    if (field && *field)
        return field;
    if (!default_value)
        fail("too few fields", "op,batch,heads,kv_heads,q_len,kv_len,head_dim,mask");
    return default_value;
}

static int64_t extent(const char *field) {
    char *end;
    int64_t value = strtoll(field, &end, 10);
    if (*end || value < 1 || value > MHA_MAX_EXTENT)
        fail("not a size", field);
    return value;
}

/* Leaves the row in `line`, and returns the part from `op` on. */
static char *find_workload(const char *name, char *line) {
    FILE *file = fopen(WORKLOADS_CSV, "r");
    if (!file)
        fail("cannot read", WORKLOADS_CSV);
    while (fgets(line, MAX_LINE, file)) {
        char *rest = line;
        if (strcmp(next_field(&rest, ""), name) == 0) {
            fclose(file);
            next_field(&rest, nullptr); /* the family */
            return rest;
        }
    }
    fclose(file);
    fail("no such workload", name);
}

struct shape parse_shape(const char *text, const char *dtype) {
    char line[MAX_LINE];
    snprintf(line, sizeof line, "%s", text);
    char *rest = strchr(text, ',') ? line : find_workload(text, line);

    struct shape shape = {.dtype = (mha_dtype)choose(dtype, dtype_names), .mask_size = 1};
    shape.op = (enum op)choose(next_field(&rest, nullptr), op_names);
    int64_t *sizes[] = {&shape.batch, &shape.heads,  &shape.kv_heads,
                        &shape.q_len, &shape.kv_len, &shape.dim};
    for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++)
        *sizes[i] = extent(next_field(&rest, nullptr));

    char *mask = next_field(&rest, "none");
    char *dash = strrchr(mask, '-');
    if (dash && dash[1] >= '0' && dash[1] <= '9') {
        shape.mask_size = extent(dash + 1);
        *dash = '\0';
    }
    shape.mask = (enum mask)choose(mask, mask_names);
    shape.dropout = strtod(next_field(&rest, "0"), nullptr);
    shape.layout = (enum layout)choose(next_field(&rest, "heads-first"), layout_names);
    shape.option = (enum option)choose(next_field(&rest, "plain"), option_names);
    return shape;
}

static int64_t at_least(int64_t value, int64_t floor) {
    return value > floor ? value : floor;
}

struct key_range visible_keys(const struct shape *shape, int64_t sequence, int64_t query) {
    int64_t keys = shape->kv_len, size = shape->mask_size;
    int64_t end = at_least(query + keys - shape->q_len + 1, 0);
    switch (shape->mask) {
    case CAUSAL:
    case DENSE_CAUSAL:
        return (struct key_range){0, end};
    case LOCAL:
    case WINDOW:
        return (struct key_range){at_least(end - size, 0), end};
    case DOCUMENTS: {
        int64_t document = at_least(end - 1, 0) * size / keys;
        return (struct key_range){(document * keys + size - 1) / size, end};
    }
    case LENGTHS:
    case PADDING: {
        int64_t shortest = at_least(keys / 4, 1);
        int64_t extra = (keys - shortest) * sequence / at_least(shape->batch - 1, 1);
        return (struct key_range){0, shortest + extra};
    }
    default:
        return (struct key_range){0, keys};
    }
}

static double projection_weights(const struct shape *shape) {
    if (shape->op == FORWARD || shape->op == BACKWARD)
        return 0;
    double width = (double)(shape->heads * shape->dim);
    return 2 * width * (width + (double)(shape->kv_heads * shape->dim));
}

double useful_flops(const struct shape *shape) {
    double pairs = 0;
    for (int64_t sequence = 0; sequence < shape->batch; sequence++)
        for (int64_t query = 0; query < shape->q_len; query++) {
            struct key_range keys = visible_keys(shape, sequence, query);
            pairs += (double)(keys.end - keys.begin) * (shape->mask == RANDOM ? 0.5 : 1);
        }
    double core = 4 * pairs * (double)(shape->heads * shape->dim);
    double projections = 2 * projection_weights(shape) * (double)(shape->batch * shape->q_len);
    bool is_layer = shape->op == LAYER || shape->op == LAYER_BACKWARD;
    for (int64_t sequence = 0; is_layer && sequence < shape->batch; sequence++) {
        /* Padding needs no keys and values. */
        int64_t padding = shape->kv_len - visible_keys(shape, sequence, shape->q_len - 1).end;
        projections -= 4 * (double)(shape->heads * shape->dim) *
                       (double)(shape->kv_heads * shape->dim * padding);
    }
    bool training = shape->op == BACKWARD || shape->op == LAYER_BACKWARD;
    return training ? 3.5 * core + 3 * projections : core + projections;
}

double bytes_to_read(const struct shape *shape) {
    double rows = (double)(shape->batch * shape->kv_heads) * (double)shape->kv_len;
    double elements = 2 * rows * (double)shape->dim + projection_weights(shape);
    return elements * (double)mha_dtype_size(shape->dtype);
}
