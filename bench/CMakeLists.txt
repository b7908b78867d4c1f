add_executable(mha_bench driver.c shape.c problem.c memory.c schedule.c)
target_link_libraries(mha_bench PRIVATE multihead m)
target_compile_definitions(mha_bench PRIVATE
  _DEFAULT_SOURCE
  WORKLOADS_CSV="${PROJECT_SOURCE_DIR}/python/multihead/bench/workloads.csv")
