# Plans are plain C, and are built, tested and fuzzed without nvcc too.
file(GLOB plans CONFIGURE_DEPENDS plan/*.c */plan*.c)
target_sources(thinmm PRIVATE ${plans})
if(NOT THINMM_WITH_CUDA)
  return()
endif()

include(${PROJECT_SOURCE_DIR}/cmake/CudaTargets.cmake)

# A file NAME.cu.in is built once for each row of encodings.inc, so that a build is parallel and a
# change to one format rebuilds that format alone.
file(GLOB templates CONFIGURE_DEPENDS */*.cu.in)
file(GLOB kernels CONFIGURE_DEPENDS */*.cu)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS plan/encodings.inc)
file(STRINGS plan/encodings.inc encodings REGEX "^TMM_ENCODING")
foreach(row ${encodings})
  string(REGEX MATCH "\\(([A-Z0-9_]+), ([a-z0-9_]+)," matched "${row}")
  set(ENCODING ${CMAKE_MATCH_1})
  set(FILE ${CMAKE_MATCH_2})
  foreach(template ${templates})
    get_filename_component(name ${template} NAME_WE)
    if(NOT (name STREQUAL "codec" AND FILE STREQUAL "plain"))
      string(TOLOWER "instances/${name}_${ENCODING}.cu" instance)
      configure_file(${template} ${instance} @ONLY)
      list(APPEND kernels ${CMAKE_CURRENT_BINARY_DIR}/${instance})
    endif()
  endforeach()
endforeach()

function(add_kernels name targets)
  add_library(${name} OBJECT ${ARGN})
  set_target_properties(${name} PROPERTIES CUDA_ARCHITECTURES OFF CUDA_STANDARD 17)
  target_include_directories(${name} PRIVATE $<TARGET_PROPERTY:thinmm,INCLUDE_DIRECTORIES>)
  # Without guards and exceptions the host code needs no C++ runtime, so a C compiler can link it.
  target_compile_options(${name} PRIVATE ${targets} -Xfatbin=-compress-all
                         -Xcompiler=-Wall,-fno-exceptions,-fno-threadsafe-statics)
  target_sources(thinmm PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()
set(hopper_kernels ${kernels})
list(FILTER hopper_kernels INCLUDE REGEX "/instances/wgmma_")
list(REMOVE_ITEM kernels ${hopper_kernels})
add_kernels(thinmm_portable "${portable_targets}" ${kernels})
add_kernels(thinmm_hopper --generate-code=arch=compute_90a,code=sm_90a ${hopper_kernels})

file(GLOB_RECURSE host_code CONFIGURE_DEPENDS *.c)
list(REMOVE_ITEM host_code ${plans})
target_sources(thinmm PRIVATE ${host_code})
target_compile_definitions(thinmm PRIVATE TMM_WITH_CUDA)
list(JOIN THINMM_CUDA_ARCHITECTURES " " built)
set_property(SOURCE runtime/runtime.c TARGET_DIRECTORY thinmm
             PROPERTY COMPILE_DEFINITIONS "TMM_CUDA_ARCHITECTURES=\"${built}\"")
target_link_libraries(thinmm PUBLIC CUDA::cudart_static)

if(THINMM_TESTS)
  add_executable(time_trials EXCLUDE_FROM_ALL ${PROJECT_SOURCE_DIR}/tools/cost_model/time_trials.cu)
  set_target_properties(time_trials PROPERTIES CUDA_ARCHITECTURES 90 CUDA_STANDARD 17)
  target_link_libraries(time_trials PRIVATE thinmm)
endif()
