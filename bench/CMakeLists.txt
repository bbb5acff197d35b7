add_library(bench_workload STATIC EXCLUDE_FROM_ALL workload.c)
target_link_libraries(bench_workload PUBLIC berth_static Threads::Threads)

add_executable(bench_calls EXCLUDE_FROM_ALL calls.c)
target_link_libraries(bench_calls PRIVATE bench_workload)
