# A user's project, which c_library.sh builds against the installed library.
cmake_minimum_required(VERSION 4.4)
project(consumer LANGUAGES C)

find_package(multihead 0.1 REQUIRED)
foreach(library multihead multihead_static)
  add_executable(with_${library} generate.c)
  target_link_libraries(with_${library} PRIVATE multihead::${library} m)
endforeach()
