#!/bin/sh
# Start-up on emulated x86 CPUs that lack the newer instructions: tests/release/old_cpus.sh BUILD_FOLDER
set -eu
build=$1
export MHA_TEST_PERCENT=2
unset MHA_ISA

# The first has only SSE2 and SSE3; the second has AVX, but neither AVX2 nor FMA.
for cpu in qemu64 qemu64,+ssse3,+sse4.1,+sse4.2,+xsave,+avx; do
    echo "$cpu runs the portable kernels, and only those"
    for program in forward backward layer; do
        report=$(qemu-x86_64 -cpu "$cpu" "$build/tests/test_$program") || { echo "$report"; exit 1; }
        if echo "$report" | grep -v ' on portable '; then exit 1; fi
    done
    echo "$cpu refuses MHA_ISA=avx2, and says what it can run"
    MHA_ISA=avx2 qemu-x86_64 -cpu "$cpu" "$build/examples/generate" 2>&1 | grep portable
done
