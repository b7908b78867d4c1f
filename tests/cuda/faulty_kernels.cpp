/* Kernels that each break one rule. The stand-in is only evidence if it stops every one.
 *
 *     faulty_kernels NAME    runs one; CMakeLists.txt lists the message that each must give */
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <string>

#include "cuda/device.cuh"

namespace {

using namespace mha::cuda;

constexpr int threads = 64, shared_bytes = 4096;

int own_piece() {
    return 16 * static_cast<int>(thread_index());
}

int other_warps_piece() {
    return own_piece() ^ 512;
}

void fill() {
    for (int offset = own_piece(); offset < shared_bytes; offset += 16 * threads)
        shared_store(offset, uint4{});
    block_barrier();
}

using Kernel = void (*)(const char *global);

std::map<std::string, Kernel> kernels() {
    return {
        {"correct",
         [](const char *global) {
             copy_async(own_piece(), global + own_piece());
             wait_for_copies();
             block_barrier();
             load_matrices(other_warps_piece());
         }},
        {"no_wait",
         [](const char *global) {
             copy_async(own_piece(), global);
             block_barrier();
             shared_load<uint4>(own_piece());
         }},
        {"wait_after_barrier",
         [](const char *global) {
             copy_async(own_piece(), global);
             block_barrier();
             wait_for_copies();
             shared_load<uint4>(thread_index() < 32 ? own_piece() : other_warps_piece());
         }},
        {"no_wait_at_exit", [](const char *global) { copy_async(own_piece(), global); }},
        {"early_overwrite",
         [](const char *global) {
             fill();
             load_matrices(own_piece() % 512);
             if (thread_index() >= 32)
                 copy_async(other_warps_piece(), global);
         }},
        {"no_warp_barrier",
         [](const char *) {
             shared_store(own_piece(), uint4{});
             load_matrices(own_piece());
         }},
        {"unwritten", [](const char *) { shared_load<float>(0); }},
        {"past_shared", [](const char *) { shared_store(shared_bytes, 0.0F); }},
        {"misaligned_copy", [](const char *global) { copy_async(own_piece(), global + 8); }},
        {"misaligned_ldmatrix",
         [](const char *) {
             fill();
             load_matrices(own_piece() + 8);
         }},
        {"bank_conflict",
         [](const char *) {
             fill();
             load_matrices(own_piece() * 2);
         }},
        {"divergent_warp",
         [](const char *) {
             if (thread_index() % 2)
                 warp_ballot(true);
         }},
        {"divergent_block",
         [](const char *) {
             if (thread_index() < 32)
                 block_barrier();
         }},
        {"past_global",
         [](const char *global) {
             const volatile auto byte = global_load<char>(global + shared_bytes);
             (void)byte;
         }},
    };
}

/* CTest fails a program that dies of a signal, whatever it prints. */
void stop(int signal_number) {
    std::fputs(signal_number == SIGSEGV ? "stopped at a guard page\n" : "", stderr);
    std::_Exit(EXIT_FAILURE);
}

} // namespace

int main(int argc, char **argv) {
    std::signal(SIGABRT, stop);
    std::signal(SIGSEGV, stop);
    void *global = nullptr;
    if (argc != 2 || cudaMalloc(&global, shared_bytes) != cudaSuccess ||
        launch_kernel<const char *>(kernels()[argv[1]], 2, threads, shared_bytes, nullptr,
                                    static_cast<char *>(global)) != cudaSuccess ||
        cudaStreamSynchronize(nullptr) != cudaSuccess)
        return EXIT_FAILURE;
    std::puts("ran to the end");
}
