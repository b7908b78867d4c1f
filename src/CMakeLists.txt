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
  target_compile_options(${name} PRIVATE -fno-math-errno)
  set(objects ${objects} $<TARGET_OBJECTS:${name}> PARENT_SCOPE)
endfunction()

# What every back end shares.
mha_add_objects(mha_common
  base/dtype.c base/memory.c base/status.c base/view.c
  attention/problem.c)

add_library(multihead SHARED ${objects})
add_library(multihead_static STATIC ${objects})
foreach(library multihead multihead_static)
  add_library(multihead::${library} ALIAS ${library})
  set_target_properties(${library} PROPERTIES OUTPUT_NAME multihead)
  target_include_directories(${library} PUBLIC
    $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
    $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
  target_link_libraries(${library} PRIVATE m Threads::Threads)
  if(MHA_USES_OPENMP)
    target_link_libraries(${library} PRIVATE OpenMP::OpenMP_C)
  endif()
endforeach()
set_target_properties(multihead PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0)
if(CMAKE_SYSTEM_NAME STREQUAL Linux)
  # A thread frees its working memory when it exits, which may be after a dlclose().
  target_link_options(multihead PRIVATE LINKER:-z,nodelete)
endif()
