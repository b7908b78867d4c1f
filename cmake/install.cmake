# The libraries, the header, a CMake package and a pkg-config file.
include(CMakePackageConfigHelpers)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/multihead)
install(TARGETS multihead multihead_static EXPORT multihead-targets FILE_SET HEADERS)
install(EXPORT multihead-targets NAMESPACE multihead:: DESTINATION ${package_dir})

configure_file(cmake/multihead-config.cmake.in multihead-config.cmake @ONLY)
write_basic_package_version_file(multihead-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES
  ${PROJECT_BINARY_DIR}/multihead-config.cmake
  ${PROJECT_BINARY_DIR}/multihead-config-version.cmake
  DESTINATION ${package_dir})

# Paths are relative to the .pc file, so that `cmake --install --prefix` and moving both work.
cmake_path(RELATIVE_PATH CMAKE_INSTALL_FULL_INCLUDEDIR
  BASE_DIRECTORY ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig OUTPUT_VARIABLE pc_to_include)
configure_file(cmake/multihead.pc.in multihead.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/multihead.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
