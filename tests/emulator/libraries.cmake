# The test-only targets, which tests/emulator/build.py builds as tests ask for them:
#
#   pyops_emulated            the .cu files, launchers included, compiled by the host compiler
#   pyops_emulated_sanitized  the same under AddressSanitizer and UndefinedBehaviorSanitizer
#   pyops_cpu_sanitized       the CPU kernels for this processor under both
#   faults                    the emulator's own test cases under both
#
# Each library registers its ops in the torch namespace of its name.
set(HERE ${CMAKE_CURRENT_LIST_DIR})
set(CMAKE_CXX_FLAGS_RELEASE -O1)
set_source_files_properties(${CUDA_SOURCES} ${HERE}/faults.cu PROPERTIES LANGUAGE CXX)

add_library(sanitizers INTERFACE)
# The three checks that are left out take a third of the compile time, and any access through such a
# pointer is AddressSanitizer's to catch.
set(SANITIZE -fsanitize=address,undefined,float-cast-overflow
  -fno-sanitize=null,pointer-overflow,object-size -fno-sanitize-recover=all)
target_compile_options(sanitizers INTERFACE ${SANITIZE} -g1 -Wno-maybe-uninitialized)
target_link_options(sanitizers INTERFACE ${SANITIZE})
target_compile_definitions(sanitizers INTERFACE PYOPS_SANITIZED)
# Instrumented, the scheduler would wipe the sanitizer's record of a stack at every switch.
set_source_files_properties(${HERE}/scheduler.cpp PROPERTIES
  COMPILE_OPTIONS "-O2;-fno-sanitize=all;-fcf-protection=none")

function(use_emulator target)
  target_sources(${target} PRIVATE ${HERE}/scheduler.cpp)
  target_include_directories(${target} BEFORE PRIVATE ${HERE}/include)
  target_compile_options(${target} PRIVATE -Wno-unknown-pragmas -fno-strict-aliasing)
endfunction()

function(add_test_library name)
  add_op_library(${name} ${ARGN})
  target_compile_definitions(${name} PRIVATE PYOPS_NAMESPACE="${name}")
endfunction()

foreach(name pyops_emulated pyops_emulated_sanitized)
  add_test_library(${name} ${CUDA_SOURCES} ${HERE}/backend.cpp csrc/common/torch/latch_cuda.cpp)
  use_emulator(${name})
endforeach()
target_link_libraries(pyops_emulated_sanitized PRIVATE sanitizers)

add_test_library(pyops_cpu_sanitized ${CPU_SOURCES} ${CPU_BACKEND_SOURCES})
target_compile_options(pyops_cpu_sanitized PRIVATE ${FLAGS_${PYOPS_TESTING_ISA}})
target_link_libraries(pyops_cpu_sanitized PRIVATE sanitizers)

add_executable(faults ${HERE}/faults.cu)
use_emulator(faults)
target_link_libraries(faults PRIVATE sanitizers)
