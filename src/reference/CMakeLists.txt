# The oracle for tests and examples. It takes the API's types and links nothing of the library.
add_library(mha_reference STATIC attention.c backward.c head.c layer.c statistics.c tensor.c)
target_include_directories(mha_reference PUBLIC . ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(mha_reference PUBLIC m)
