# The one build definition. setup.py drives it for the package, and the tests for the emulator.
cmake_minimum_required(VERSION 3.25)
project(pyops LANGUAGES CXX)

set(PYOPS_CUDA ON CACHE STRING "Build the CUDA library: ON if nvcc is found, OFF, or REQUIRED")
set(PYOPS_BUILD_ISA "" CACHE STRING "The CPU libraries: one instruction set, native, or all")
set(PYOPS_CUDA_ARCH_LIST "" CACHE STRING "As TORCH_CUDA_ARCH_LIST, such as '8.0 9.0+PTX'")
set(PYOPS_TORCH_ROOT "" CACHE PATH "Torch's folder, if it is not the one that Python imports")

set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_SKIP_RPATH ON)  # Torch's libraries are loaded before ours, wherever they are by then.
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

# Only torch's headers and one library are needed. find_package(Torch) would ask for all of CUDA.
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
function(find_python_package name variable)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
            "import importlib.util as u; print(u.find_spec('${name}').submodule_search_locations[0])"
    OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(${variable} ${folder} PARENT_SCOPE)
endfunction()
set(TORCH_ROOT ${PYOPS_TORCH_ROOT})
if(NOT TORCH_ROOT)
  find_python_package(torch TORCH_ROOT)
endif()

include_directories(csrc)
add_compile_options(-std=c++20)  # As a flag: Debian 12's CMake does not know that nvcc has C++20.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-ffp-contract=off;-fno-math-errno>")

add_library(torch INTERFACE)
target_include_directories(torch SYSTEM INTERFACE ${TORCH_ROOT}/include)
target_compile_definitions(torch INTERFACE TORCH_TARGET_VERSION=0x020a000000000000)  # 2.10
target_link_directories(torch INTERFACE ${TORCH_ROOT}/lib)
target_link_libraries(torch INTERFACE torch_cpu)

file(GLOB OP_SOURCES CONFIGURE_DEPENDS csrc/*/op.cpp)
file(GLOB CPU_SOURCES CONFIGURE_DEPENDS csrc/*/cpu*.cpp)
file(GLOB CUDA_FILES CONFIGURE_DEPENDS csrc/*/cuda*.cu)
include(csrc/batches.cmake)
write_batches(CUDA_SOURCES ${CUDA_FILES})
set(TORCH_SOURCES ${PROJECT_SOURCE_DIR}/csrc/common/torch)
set(CPU_BACKEND_SOURCES ${TORCH_SOURCES}/backend_cpu.cpp ${TORCH_SOURCES}/workers_cpu.cpp)

add_library(ops OBJECT ${OP_SOURCES}
  ${TORCH_SOURCES}/call.cpp ${TORCH_SOURCES}/fork.cpp ${TORCH_SOURCES}/pixels.cpp)
# Torch's headers take longer to compile than these files do, so they are all compiled as one.
set_target_properties(ops PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
find_package(Threads REQUIRED)
target_link_libraries(ops PUBLIC torch Threads::Threads ${CMAKE_DL_LIBS})

function(add_op_library name)
  add_library(${name} MODULE ${ARGN})
  set_target_properties(${name} PROPERTIES SUFFIX .so)
  target_link_libraries(${name} PRIVATE ops)
  install(TARGETS ${name} DESTINATION .)
endfunction()

set(FLAGS_avx2 -mavx2 -mfma -mf16c)
set(FLAGS_avx512 ${FLAGS_avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)

set(INSTRUCTION_SETS baseline)
set(NATIVE_INSTRUCTION_SET baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  list(APPEND INSTRUCTION_SETS avx2 avx512)
  execute_process(COMMAND ${CMAKE_CXX_COMPILER} -march=native -dM -E -x c++ /dev/null
                  OUTPUT_VARIABLE native_macros)
  if(native_macros MATCHES "__AVX512VL__")  # No processor has it without the three others.
    set(NATIVE_INSTRUCTION_SET avx512)
  elseif(native_macros MATCHES "__AVX2__")
    set(NATIVE_INSTRUCTION_SET avx2)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  set(INSTRUCTION_SETS neon)  # Every 64-bit ARM processor has it, so it needs no flags.
  set(NATIVE_INSTRUCTION_SET neon)
endif()
if(NOT PYOPS_BUILD_ISA)
  # AVX2 comes with AVX-512, so that a container or a cluster's environment runs on other machines.
  set(INSTRUCTION_SETS ${NATIVE_INSTRUCTION_SET})
  if(NATIVE_INSTRUCTION_SET STREQUAL "avx512")
    list(APPEND INSTRUCTION_SETS avx2)
  endif()
elseif(PYOPS_BUILD_ISA STREQUAL "native")
  set(INSTRUCTION_SETS ${NATIVE_INSTRUCTION_SET})
elseif(PYOPS_BUILD_ISA IN_LIST INSTRUCTION_SETS)
  set(INSTRUCTION_SETS ${PYOPS_BUILD_ISA})
elseif(NOT PYOPS_BUILD_ISA STREQUAL "all")
  list(JOIN INSTRUCTION_SETS ", " names)
  message(FATAL_ERROR "PYOPS_BUILD_ISA must be all, native or one of ${names}, got ${PYOPS_BUILD_ISA}")
endif()

# One whole library per instruction set. In a shared one the linker could give the baseline code an
# inline function that was compiled for AVX-512.
add_library(backend_cpu OBJECT ${CPU_BACKEND_SOURCES})
target_link_libraries(backend_cpu PUBLIC torch)
target_compile_definitions(backend_cpu PRIVATE PYOPS_NAMESPACE="pyops")
foreach(instruction_set ${INSTRUCTION_SETS})
  add_op_library(pyops_${instruction_set} ${CPU_SOURCES})
  target_link_libraries(pyops_${instruction_set} PRIVATE backend_cpu)
  target_compile_options(pyops_${instruction_set} PRIVATE ${FLAGS_${instruction_set}})
endforeach()
list(JOIN INSTRUCTION_SETS " " BUILT_INSTRUCTION_SETS)

include(csrc/cuda.cmake)

find_python_package(pybind11 PYBIND11_ROOT)
Python_add_library(_native MODULE WITH_SOABI csrc/python/module.cpp)
target_include_directories(_native SYSTEM PRIVATE ${PYBIND11_ROOT}/include)
target_compile_definitions(_native PRIVATE
  PYOPS_COMPILER="${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}"
  PYOPS_INSTRUCTION_SETS="${BUILT_INSTRUCTION_SETS}"
  PYOPS_CUDA_VERSION="${BUILT_CUDA_VERSION}"
  PYOPS_CUDA_ARCHITECTURES="${BUILT_CUDA_ARCHITECTURES}")
install(TARGETS _native DESTINATION .)

if(EXISTS ${PROJECT_SOURCE_DIR}/tests/emulator/CMakeLists.txt)  # The sdist has no tests.
  add_subdirectory(tests/emulator EXCLUDE_FROM_ALL)
endif()
