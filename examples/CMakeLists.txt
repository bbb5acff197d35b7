foreach(example streams own_device plan_graph)
    add_executable(example_${example} EXCLUDE_FROM_ALL ${example}.c)
    target_link_libraries(example_${example} PRIVATE Berth::berth)
endforeach()
