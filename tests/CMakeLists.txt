# Each c/test_NAME.c is one program and the CTest test NAME. c/support/check.h says how to run one.
find_package(Threads REQUIRED)
file(GLOB support_sources CONFIGURE_DEPENDS c/support/*.c)
add_library(mha_test_support STATIC ${support_sources})
target_link_libraries(mha_test_support PUBLIC multihead mha_reference Threads::Threads)
target_compile_definitions(mha_test_support PRIVATE MHA_USES_OPENMP=$<BOOL:${MHA_USES_OPENMP}>)

file(GLOB test_sources CONFIGURE_DEPENDS c/test_*.c)
foreach(source ${test_sources})
  cmake_path(GET source STEM program)
  string(REPLACE "test_" "" name ${program})
  add_executable(${program} ${source})
  target_link_libraries(${program} PRIVATE mha_test_support)
  add_test(NAME ${name} COMMAND ${program})
  set_tests_properties(${name} PROPERTIES LABELS cpu)
endforeach()
set_tests_properties(huge PROPERTIES LABELS huge)

# Always compiled, so that it keeps up with the API; linked only where libFuzzer is wanted.
option(MHA_FUZZ "Link the fuzzer; needs Clang and coverage flags, as in the sanitizers preset" OFF)
add_library(mha_fuzz_target OBJECT fuzz/calls.c fuzz/input.c)
target_link_libraries(mha_fuzz_target PUBLIC multihead mha_reference)
if(MHA_FUZZ)
  add_executable(fuzz)
  target_link_libraries(fuzz PRIVATE mha_fuzz_target -fsanitize=fuzzer)
  add_test(NAME fuzz COMMAND fuzz -seed=1 -runs=10000 -len_control=0 -max_len=600 -verbosity=0
                                  -print_funcs=0)
  set_tests_properties(fuzz PROPERTIES LABELS fuzz)
endif()
