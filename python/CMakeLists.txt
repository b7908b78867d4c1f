find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module NumPy)

add_library(multihead_python MODULE
  native/call.c native/fields.c native/module.c native/numpy_arrays.c
  native/torch_shortcuts.c native/torch_tensors.c native/wrappers.c)
target_link_libraries(multihead_python PRIVATE multihead_static Python::Module Python::NumPy)
target_compile_definitions(multihead_python PRIVATE Py_LIMITED_API=0x030B0000)
set_target_properties(multihead_python PROPERTIES PREFIX "" OUTPUT_NAME _native SUFFIX .abi3.so)
if(LINUX)
  # Keeps this copy of the library apart from a libmultihead.so in the same process.
  target_link_options(multihead_python PRIVATE LINKER:--exclude-libs,ALL)
endif()

if(SKBUILD)
  install(TARGETS multihead_python LIBRARY DESTINATION multihead COMPONENT python)
else()
  set_target_properties(multihead_python PROPERTIES LIBRARY_OUTPUT_DIRECTORY
                                                    ${CMAKE_CURRENT_SOURCE_DIR}/multihead)
endif()
