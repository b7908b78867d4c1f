#include "check.h"

#include "hooks.h"
#include "random.h"
#include "tensors.h"

#include <setjmp.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MAX_TESTS = 128, FAILURES_SHOWN_PER_TEST = 3 };

typedef struct test {
    const char *name;
    void (*body)(void);
    int cases;
} test;

static test tests[MAX_TESTS];
static int test_count;
static char description[8192];
static jmp_buf case_end;

void register_test(const char *name, void (*body)(void), int cases) {
    if (test_count == MAX_TESTS)
        abort();
    tests[test_count++] = (test){name, body, cases};
}

long scaled(long count) {
    const char *percent = getenv("MHA_TEST_PERCENT");
    return percent ? (count * strtol(percent, nullptr, 10) + 99) / 100 : count;
}

void describe(const char *format, ...) {
    const size_t used = strlen(description);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(description + used, sizeof description - used, format, arguments);
    va_end(arguments);
}

void fail(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    printf("%s\n  ", description);
    vprintf(format, arguments);
    printf("\n\n");
    va_end(arguments);
    longjmp(case_end, 1);
}

void check_status(mha_status got, mha_status expected, const char *named, const char *file,
                  int line) {
    if (got != expected)
        fail("%s:%d: status %d, expected %d: %s", file, line, got, expected,
             got == MHA_OK ? "no error" : mha_last_error());
    if (named && !strstr(mha_last_error(), named))
        fail("%s:%d: \"%s\" is missing from: %s", file, line, named, mha_last_error());
}

/* The handler is reset on entry, so the signal ends the process when it is raised again. */
static void report_crash(int signal_number) {
    if (write(STDOUT_FILENO, description, strlen(description)) > 0)
        psignal(signal_number, "\n  crashed");
    raise(signal_number);
}

static void report_crashes() {
    const int signals[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT};
    const struct sigaction action = {.sa_handler = report_crash, .sa_flags = (int)SA_RESETHAND};
    for (int n = 0; n < COUNT_OF(signals); n++) {
        struct sigaction sanitizers;
        sigaction(signals[n], nullptr, &sanitizers);
        if (sanitizers.sa_handler == SIG_DFL)
            sigaction(signals[n], &action, nullptr);
    }
}

static bool run_case(const char *program, const test *t, const char *isa, long seed) {
    description[0] = '\0';
    describe("FAILED: MHA_ISA=%s %s %s %ld", isa, program, t->name, seed);
    random_seed((uint64_t)seed);
    volatile bool passed = false;
    if (setjmp(case_end) == 0) {
        CHECK_OK(mha_set_isa(isa));
        watch_heap(); /* so that no result can lean on what working memory held before */
        if (!MHA_USES_OPENMP)
            use_pthread_pool();
        t->body();
        check_gaps_unwritten();
        passed = true;
    }
    mha_set_parallel_for(nullptr, nullptr);
    mha_set_allocator(nullptr);
    mha_set_num_threads(0);
    release_tensors();
    return passed;
}

static int kernel_set_count() {
    int count = 0;
    while (mha_available_isa(count))
        count++;
    return count;
}

/* Seeds go on counting from one kernel set to the next, so the code they share sees more cases.
 * The portable set goes first, so that a set meets the same cases on every CPU that runs it. */
static bool run_test(const char *program, const test *t, const char *only_seed) {
    const char *only_isa = getenv("MHA_ISA");
    const long cases = only_seed || t->cases == 1 ? 1 : scaled(t->cases);
    long seed = 0;
    bool passed = true;
    for (int n = only_isa ? 1 : kernel_set_count(); n-- > 0;) {
        const char *isa = only_isa ? only_isa : mha_available_isa(n);
        long ran = 0, failures = 0;
        for (; ran < cases && failures < FAILURES_SHOWN_PER_TEST; ran++, seed++)
            failures +=
                !run_case(program, t, isa, only_seed ? strtol(only_seed, nullptr, 10) : seed);
        printf("%-4s %s on %s (%ld of %ld)\n", failures ? "FAIL" : "ok", t->name, isa,
               ran - failures, ran);
        passed = passed && !failures;
    }
    return passed;
}

int main(int argc, char **argv) {
    setvbuf(stdout, nullptr, _IOLBF, 0);
    report_crashes();
    int ran = 0, failed = 0;
    for (int n = 0; n < test_count; n++) {
        if (argc > 1 && strcmp(argv[1], tests[n].name) != 0)
            continue;
        ran++;
        failed += !run_test(argv[0], &tests[n], argc > 2 ? argv[2] : nullptr);
    }
    if (!ran)
        printf("no such test\n");
    return ran && !failed ? EXIT_SUCCESS : EXIT_FAILURE;
}
