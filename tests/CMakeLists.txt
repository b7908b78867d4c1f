# Each c/test_NAME.c is one program and the CTest test NAME. c/support/check.h says how to run one.
file(GLOB support_sources CONFIGURE_DEPENDS c/support/*.c)
add_library(mha_test_support STATIC ${support_sources})
target_link_libraries(mha_test_support PUBLIC multihead mha_reference)

find_package(Threads REQUIRED)
file(GLOB test_sources CONFIGURE_DEPENDS c/test_*.c)
foreach(source ${test_sources})
  cmake_path(GET source STEM program)
  string(REPLACE "test_" "" name ${program})
  add_executable(${program} ${source})
  target_link_libraries(${program} PRIVATE mha_test_support Threads::Threads)
  add_test(NAME ${name} COMMAND ${program})
  set_tests_properties(${name} PROPERTIES LABELS cpu)
endforeach()
# Until the library defines the whole header.
target_link_options(mha_test_support INTERFACE LINKER:--unresolved-symbols=ignore-all LINKER:-z,lazy LINKER:--export-dynamic)
