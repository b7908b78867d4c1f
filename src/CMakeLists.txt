find_package(Threads REQUIRED)
if(MHA_OPENMP)
  find_package(OpenMP COMPONENTS C)
  if(NOT OpenMP_C_FOUND)
    message(WARNING "No OpenMP: multihead will use one thread, unless given mha_set_parallel_for")
  endif()
endif()
set(MHA_USES_OPENMP ${OpenMP_C_FOUND} CACHE INTERNAL "")

function(mha_add_objects name)
  add_library(${name} OBJECT ${ARGN})
  target_include_directories(${name} PUBLIC ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
  # Only the multiply-adds that the source asks for are fused, so every path rounds alike.
  target_compile_options(${name} PRIVATE -fno-math-errno -ffp-contract=off)
  set(objects ${objects} $<TARGET_OBJECTS:${name}> PARENT_SCOPE)
endfunction()

# What every back end shares.
mha_add_objects(mha_common
  base/dtype.c base/memory.c base/status.c base/view.c
  attention/inspection.c attention/problem.c
  layer/shape.c)

mha_add_objects(mha_cpu
  cpu/attention.c cpu/backward.c cpu/backward_layout.c cpu/backward_sweep.c cpu/cores.c
  cpu/dispatch.c cpu/float_state.c cpu/forward.c cpu/inspect.c cpu/keys.c cpu/lookahead.c
  cpu/magnitude.c cpu/mask.c cpu/mask_row.c cpu/matmul.c cpu/matmul_task.c cpu/matrix.c cpu/merge.c
  cpu/panel.c cpu/peak.c cpu/scores.c cpu/statistics.c cpu/sweep.c cpu/sweep_finish.c cpu/threads.c
  layer/cache.c layer/cache_store.c layer/layer.c layer/rotary.c layer/used_keys.c)
if(MHA_USES_OPENMP)
  target_link_libraries(mha_cpu PRIVATE OpenMP::OpenMP_C)
endif()

# Compiles cpu/kernels/<isa>.c into the table mha_<isa>_<arithmetic>, with the flags that follow.
macro(mha_add_kernels isa arithmetic)
  set(table mha_${isa}_${arithmetic})
  mha_add_objects(${table} cpu/kernels/${isa}.c)
  # The kernels order their operations to fit the registers, which GCC would otherwise undo.
  target_compile_options(${table} PRIVATE $<$<C_COMPILER_ID:GNU>:-fno-tree-ter -fira-region=all> ${ARGN})
  target_compile_definitions(${table} PRIVATE
    KERNELS=${table}
    UNPAIRED_KERNELS=$<IF:$<STREQUAL:${arithmetic},bf16>,mha_${isa}_f32,${table}>
    REAL_BYTES=$<IF:$<STREQUAL:${arithmetic},f64>,8,4>
    PAIRED=$<STREQUAL:${arithmetic},bf16>)
endmacro()

set(avx2_flags -mavx2 -mfma -mf16c)
set(avx512_flags ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
set(bf16_flags ${avx512_flags} -mavx512bf16)
if(MHA_EMULATE_AVX512)
  set(avx512_flags ${avx2_flags} -O1 -Wno-psabi -isystem${PROJECT_SOURCE_DIR}/tests/emulated_avx512)
  set(bf16_flags ${avx512_flags})
  target_compile_definitions(mha_cpu PRIVATE MHA_EMULATE_AVX512)
endif()

include(CheckSymbolExists)
check_symbol_exists(__x86_64__ "" MHA_TARGETS_X86)
check_symbol_exists(__aarch64__ "" MHA_TARGETS_ARM)
foreach(real f32 f64)
  if(MHA_TARGETS_X86)
    mha_add_kernels(avx512 ${real} ${avx512_flags})
    mha_add_kernels(avx2 ${real} ${avx2_flags})
  elseif(MHA_TARGETS_ARM)
    mha_add_kernels(neon ${real})
  endif()
  mha_add_kernels(portable ${real} -Wno-psabi)
endforeach()
if(MHA_TARGETS_X86)
  mha_add_kernels(avx512 bf16 ${bf16_flags})
endif()

add_library(multihead SHARED ${objects})
add_library(multihead_static STATIC ${objects})
foreach(library multihead multihead_static)
  add_library(multihead::${library} ALIAS ${library})
  set_target_properties(${library} PROPERTIES OUTPUT_NAME multihead)
  target_sources(${library} PUBLIC FILE_SET HEADERS
    BASE_DIRS ${PROJECT_SOURCE_DIR}/include FILES ${PROJECT_SOURCE_DIR}/include/multihead.h)
  target_link_libraries(${library} PRIVATE m Threads::Threads)
  if(MHA_USES_OPENMP)
    target_link_libraries(${library} PRIVATE OpenMP::OpenMP_C)
  endif()
endforeach()
set_target_properties(multihead PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0)
if(LINUX)
  # A thread frees its working memory when it exits, which may be after a dlclose().
  target_link_options(multihead PRIVATE LINKER:-z,nodelete)
endif()
