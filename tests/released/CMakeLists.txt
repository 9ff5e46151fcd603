# Programs compiled against the headers of 0.1.0, and linked with today's library.
foreach(source ${PROJECT_SOURCE_DIR}/examples/gated_mlp.c older_packing.c)
  get_filename_component(name ${source} NAME_WE)
  add_executable(released_${name} ${source})
  target_include_directories(released_${name} BEFORE PRIVATE 0.1.0/include ../c)
  target_link_libraries(released_${name} PRIVATE thinmm)
  add_test(NAME released_${name} COMMAND released_${name})
endforeach()
