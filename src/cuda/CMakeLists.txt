# The plan is plain C, and is built, tested and fuzzed without nvcc too.
file(GLOB plans CONFIGURE_DEPENDS plan/*.c */plan*.c)
target_sources(thinmm PRIVATE ${plans})
if(NOT THINMM_WITH_CUDA)
  return()
endif()

# sm_80 code serves every 8.x GPU, and compute_90 PTX every GPU after Hopper. There is no older PTX,
# so whatever a GPU with dependent launch loads contains the wait.
set(THINMM_CUDA_ARCHITECTURES "80-real;90" CACHE STRING "Targets of the portable kernels")

function(add_kernels name architectures)
  add_library(${name} OBJECT ${ARGN})
  set_target_properties(${name} PROPERTIES CUDA_ARCHITECTURES "${architectures}" CUDA_STANDARD 17)
  target_include_directories(${name} PRIVATE $<TARGET_PROPERTY:thinmm,INCLUDE_DIRECTORIES>)
  # Without guards and exceptions the host code needs no C++ runtime, so a C compiler can link it.
  target_compile_options(${name} PRIVATE --threads=0 -Xfatbin=-compress-all
                         -Xcompiler=-Wall,-fno-exceptions,-fno-threadsafe-statics)
  target_sources(thinmm PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()
file(GLOB portable CONFIGURE_DEPENDS */*.cu)
list(FILTER portable EXCLUDE REGEX /wgmma/)
add_kernels(thinmm_portable "${THINMM_CUDA_ARCHITECTURES}" ${portable})
add_kernels(thinmm_hopper 90a wgmma/wgmma_kernel.cu)

file(GLOB_RECURSE host_code CONFIGURE_DEPENDS *.c)
list(REMOVE_ITEM host_code ${plans})
target_sources(thinmm PRIVATE ${host_code})
target_compile_definitions(thinmm PRIVATE TMM_WITH_CUDA)
target_link_libraries(thinmm PUBLIC CUDA::cudart_static)

if(THINMM_TESTS)
  add_executable(time_trials EXCLUDE_FROM_ALL ${PROJECT_SOURCE_DIR}/tools/cost_model/time_trials.cu)
  set_target_properties(time_trials PROPERTIES CUDA_ARCHITECTURES 90 CUDA_STANDARD 17)
  target_link_libraries(time_trials PRIVATE thinmm)
endif()
