# Which GPUs to build for when TORCH_CUDA_ARCH_LIST is not set.

set(OLDEST_CAPABILITY 7.5)
# Code for one capability also runs on later ones of the same major version.
set(COMMON_CAPABILITIES ${OLDEST_CAPABILITY} 8.0 9.0 10.0 12.0)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  list(INSERT COMMON_CAPABILITIES 2 8.7)  # Jetson Orin. A Jetson runs only code built for it.
endif()

# Sets `result` to a list such as "8.6;9.0+PTX": the visible GPUs, or else the common ones.
# Where `nvcc` does not know a GPU, the newest earlier one that it knows stands in, with its PTX.
function(default_cuda_architectures nvcc result)
  execute_process(COMMAND ${nvcc} --list-gpu-code OUTPUT_VARIABLE known COMMAND_ERROR_IS_FATAL ANY)
  string(REGEX MATCHALL "sm_[0-9]+" known "${known}")
  list(TRANSFORM known REPLACE "sm_([0-9]+)([0-9])" "\\1.\\2")
  list(SORT known COMPARE NATURAL ORDER DESCENDING)

  execute_process(COMMAND ${Python_EXECUTABLE} ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/visible_gpus.py
                  OUTPUT_VARIABLE visible COMMAND_ERROR_IS_FATAL ANY)
  string(REGEX MATCHALL "[0-9.]+" visible "${visible}")

  set(chosen "")
  foreach(gpu ${visible})
    if(gpu VERSION_LESS OLDEST_CAPABILITY)
      message(WARNING "pyops: a GPU has compute capability ${gpu}, and needs ${OLDEST_CAPABILITY}")
      continue()
    endif()
    foreach(capability ${known})
      if(capability VERSION_EQUAL gpu)
        list(APPEND chosen ${capability})
        break()
      elseif(capability VERSION_LESS gpu)
        list(REMOVE_ITEM chosen ${capability})
        list(APPEND chosen ${capability}+PTX)
        break()
      endif()
    endforeach()
  endforeach()
  if(NOT chosen)
    foreach(capability ${COMMON_CAPABILITIES})
      if(capability IN_LIST known)
        list(APPEND chosen ${capability})
      endif()
    endforeach()
  endif()
  list(TRANSFORM chosen REPLACE "([0-9])$" "\\1+PTX" AT -1)
  list(REMOVE_DUPLICATES chosen)
  set(${result} ${chosen} PARENT_SCOPE)
endfunction()
