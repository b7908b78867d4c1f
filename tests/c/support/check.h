/* A small test runner. Each test runs on every kernel set that the CPU has, or on MHA_ISA alone.
 *
 *     test_forward                 every test
 *     test_forward NAME            one test
 *     test_forward NAME SEED       one case of a random test
 *
 * MHA_TEST_PERCENT scales the number of random cases. */
#ifndef MHA_TESTS_CHECK_H
#define MHA_TESTS_CHECK_H

#include <multihead.h>

void register_test(const char *name, void (*body)(void), int cases);

/* A test that runs `cases` times, each with the random generator on a seed of its own. */
#define RANDOM_TEST(name, cases)                                                                   \
    static void name();                                                                            \
    [[gnu::constructor]] static void register_##name() {                                           \
        register_test(#name, name, cases);                                                         \
    }                                                                                              \
    static void name(void)

#define TEST(name) RANDOM_TEST(name, 1)

/* `count` scaled by MHA_TEST_PERCENT, rounded up. */
long scaled(long count);

/* Adds to the description that is printed if the current case fails. */
[[gnu::format(printf, 1, 2)]] void describe(const char *format, ...);

/* Ends the current case. Only for the thread that runs the test. */
[[gnu::format(printf, 1, 2), noreturn]] void fail(const char *format, ...);

#define CHECK(condition)                                                                           \
    ((condition) ? (void)0 : fail("%s:%d: not true: %s", __FILE__, __LINE__, #condition))

void check_status(mha_status got, mha_status expected, const char *named, const char *file,
                  int line);

#define CHECK_OK(call) check_status(call, MHA_OK, nullptr, __FILE__, __LINE__)

/* The call must fail with this status, and a message that holds the text `named`. */
#define CHECK_FAILS(call, status, named) check_status(call, status, named, __FILE__, __LINE__)

#define COUNT_OF(array) ((int64_t)(sizeof(array) / sizeof((array)[0])))

#endif
