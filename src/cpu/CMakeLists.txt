option(THINMM_OPENMP "Run on the OpenMP runtime that the process has loaded, if any" ON)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.c)
target_sources(thinmm PRIVATE ${sources})

function(add_source_options files)
  set_property(SOURCE ${files} TARGET_DIRECTORY thinmm APPEND PROPERTY COMPILE_OPTIONS ${ARGN})
endfunction()

# Without contraction, a vectorised loop and its scalar tail round alike.
add_source_options("${sources}" -ffp-contract=off -fno-trapping-math -D_GNU_SOURCE)
if(THINMM_SANITIZE)
  add_source_options("${sources}" -DTMM_KERNELS_UNSPECIALISED)
endif()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_source_options(kernels/avx2.c ${avx2})
  add_source_options(kernels/avx512.c ${avx512})
  add_source_options(kernels/avx512_bf16.c ${avx512} -mavx512bf16 -mavx512vbmi -mavx512vnni)
elseif(CMAKE_C_COMPILER_ID STREQUAL GNU)
  # Scheduling before registers are allocated makes GCC spill the sums.
  add_source_options(kernels/neon.c -fno-schedule-insns)
endif()

if(THINMM_OPENMP AND CMAKE_SYSTEM_NAME STREQUAL Linux)
  add_source_options(threads/openmp.c -DTMM_WITH_OPENMP)
endif()
set(THREADS_PREFER_PTHREAD_FLAG ON)
find_package(Threads REQUIRED)
target_link_libraries(thinmm PUBLIC Threads::Threads ${CMAKE_DL_LIBS})
