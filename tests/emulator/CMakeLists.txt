# The test-only targets, which build.py builds as tests ask for them:
#
#   pyops_emulated            the .cu files, launchers included, compiled by the host compiler
#   pyops_emulated_sanitized  the same under AddressSanitizer and UndefinedBehaviorSanitizer
#   pyops_cpu_sanitized       the CPU kernels for this processor under both
#   faults                    the emulator's own test cases under both
#
# Each library registers its ops in the torch namespace of its name. They share the objects that
# check arguments and talk to torch with the real libraries.
set(CMAKE_CXX_FLAGS_RELEASE -O1)
set_source_files_properties(${CUDA_SOURCES} faults.cu PROPERTIES LANGUAGE CXX)

add_library(sanitizers INTERFACE)
set(SANITIZE -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
target_compile_options(sanitizers INTERFACE ${SANITIZE} -g1 -Wno-maybe-uninitialized)
target_link_options(sanitizers INTERFACE ${SANITIZE})
target_compile_definitions(sanitizers INTERFACE PYOPS_SANITIZED)
# Instrumented, the scheduler would wipe the sanitizer's record of a stack at every switch.
set_source_files_properties(scheduler.cpp PROPERTIES
  COMPILE_OPTIONS "-O2;-fno-sanitize=all;-fcf-protection=none")

function(use_emulator target)
  target_sources(${target} PRIVATE scheduler.cpp)
  target_include_directories(${target} BEFORE PRIVATE include)
  target_compile_options(${target} PRIVATE -Wno-unknown-pragmas -fno-strict-aliasing)
endfunction()

function(add_test_library name)
  add_op_library(${name} ${ARGN})
  target_compile_definitions(${name} PRIVATE PYOPS_NAMESPACE="${name}")
endfunction()

foreach(name pyops_emulated pyops_emulated_sanitized)
  add_test_library(${name} ${CUDA_SOURCES} backend.cpp ${TORCH_SOURCES}/latch_cuda.cpp)
  use_emulator(${name})
endforeach()
target_link_libraries(pyops_emulated_sanitized PRIVATE sanitizers)

add_test_library(pyops_cpu_sanitized ${CPU_SOURCES} ${CPU_BACKEND_SOURCES})
target_compile_options(pyops_cpu_sanitized PRIVATE ${FLAGS_${NATIVE_INSTRUCTION_SET}})
target_link_libraries(pyops_cpu_sanitized PRIVATE sanitizers)

add_executable(faults faults.cu)
use_emulator(faults)
target_link_libraries(faults PRIVATE sanitizers)
