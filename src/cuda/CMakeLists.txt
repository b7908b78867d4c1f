# libmultihead_cuda. It shares src/base and src/attention with the CPU library, but needs no other.
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES)
  set(CMAKE_CUDA_ARCHITECTURES OFF)
  # The kernels need nothing newer than sm_80, so one PTX serves both, and later GPUs compile it.
  set(default_architectures "-gencode=arch=compute_80,code=[compute_80,sm_80,sm_90a]")
endif()
enable_language(CXX CUDA)
find_package(CUDAToolkit 13.5 REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cu)

# The same sources make the library and, in tests/cuda, its stand-in on the host.
function(mha_add_cuda_library name)
  add_library(${name} SHARED ${ARGN} $<TARGET_OBJECTS:mha_common>)
  target_include_directories(${name}
    PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
    PRIVATE ${PROJECT_SOURCE_DIR}/src)
  target_include_directories(${name} SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
  target_link_options(${name} PRIVATE
    $<HOST_LINK:LINKER:--version-script=${PROJECT_SOURCE_DIR}/src/cuda/exports.map,-z,nodelete>)
endfunction()

mha_add_cuda_library(multihead_cuda ${sources})
add_library(multihead::multihead_cuda ALIAS multihead_cuda)
set_target_properties(multihead_cuda PROPERTIES
  VERSION ${PROJECT_VERSION} SOVERSION 0 CUDA_RUNTIME_LIBRARY None
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/src INSTALL_RPATH_USE_LINK_PATH ON)
target_link_libraries(multihead_cuda PRIVATE CUDA::cudart CUDA::cublas)

# Only a written fmaf() fuses, so that forward and backward round a score alike.
target_compile_options(multihead_cuda PRIVATE
  "$<$<COMPILE_LANGUAGE:CUDA>:${default_architectures};--fmad=false>"
  "$<$<COMPILE_LANGUAGE:CUDA>:-Xptxas=--warn-on-spills,--warn-on-local-memory-usage>")

install(TARGETS multihead_cuda EXPORT multihead-targets)
install(FILES ${PROJECT_SOURCE_DIR}/include/multihead_cuda.h TYPE INCLUDE)
