# The CUDA library. It is built wherever nvcc is found, whether or not a GPU is.
# Sets BUILT_CUDA_VERSION and BUILT_CUDA_ARCHITECTURES, which stay empty otherwise.
if(NOT PYOPS_CUDA)
  return()
endif()
find_program(NVCC NAMES $ENV{CUDACXX} nvcc HINTS $ENV{CUDA_HOME}/bin PATHS /usr/local/cuda/bin)
if(NVCC)
  execute_process(COMMAND ${NVCC} --version OUTPUT_VARIABLE banner)
endif()
if(NOT "${banner}" MATCHES "release ([0-9]+)" OR CMAKE_MATCH_1 LESS 12)
  if(PYOPS_CUDA STREQUAL "REQUIRED")
    message(FATAL_ERROR "pyops: PYOPS_CUDA is REQUIRED, and nvcc 12 or later was not found")
  endif()
  message(WARNING "pyops: nvcc 12 or later was not found, so only the CPU kernels are built")
  return()
endif()

string(REGEX MATCHALL "[^ ;,]+" requested "${PYOPS_CUDA_ARCH_LIST}")
if(NOT requested)
  include(${CMAKE_CURRENT_LIST_DIR}/cuda_architectures.cmake)
  default_cuda_architectures(${NVCC} requested)
endif()
set(CMAKE_CUDA_ARCHITECTURES "")
foreach(entry ${requested})
  if(NOT entry MATCHES "^([0-9]+)\\.([0-9][af]?)(\\+PTX)?$")
    message(FATAL_ERROR "TORCH_CUDA_ARCH_LIST must hold entries such as 8.0 or 9.0+PTX, got ${entry}")
  endif()
  list(APPEND CMAKE_CUDA_ARCHITECTURES ${CMAKE_MATCH_1}${CMAKE_MATCH_2}-real)
  if(CMAKE_MATCH_3)
    list(APPEND CMAKE_CUDA_ARCHITECTURES ${CMAKE_MATCH_1}${CMAKE_MATCH_2}-virtual)
  endif()
endforeach()

set(CMAKE_CUDA_COMPILER ${NVCC})
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)  # So that the library loads beside any CUDA build of torch.
enable_language(CUDA)

add_op_library(pyops_cuda ${CUDA_SOURCES} csrc/common/torch/backend_cuda.cpp
               csrc/common/torch/latch_cuda.cpp)
target_include_directories(pyops_cuda SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
file(STRINGS csrc/nvcc.flags NVCC_FLAGS)
target_compile_options(pyops_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${NVCC_FLAGS};-Xfatbin=-compress-all>")
target_link_options(pyops_cuda PRIVATE LINKER:--exclude-libs,ALL)
target_link_libraries(pyops_cuda PRIVATE ${CMAKE_DL_LIBS})

# ptxas tells of spills only as it compiles, so the build keeps a record for the tests.
set_property(TARGET pyops_cuda PROPERTY CUDA_COMPILER_LAUNCHER
  ${Python_EXECUTABLE} ${CMAKE_CURRENT_LIST_DIR}/record_spills.py ${CMAKE_CUDA_COMPILER_LAUNCHER})
set(objects "$<FILTER:$<TARGET_OBJECTS:pyops_cuda>,INCLUDE,[.]cu[.]o$>")
add_custom_command(TARGET pyops_cuda POST_BUILD
  COMMAND ${CMAKE_COMMAND} -E cat "$<JOIN:${objects},.txt;>.txt" > libpyops_cuda.spills
  COMMAND_EXPAND_LISTS VERBATIM)
install(FILES ${CMAKE_BINARY_DIR}/libpyops_cuda.spills DESTINATION .)

set(BUILT_CUDA_VERSION ${CMAKE_CUDA_COMPILER_VERSION})
list(JOIN requested " " BUILT_CUDA_ARCHITECTURES)
