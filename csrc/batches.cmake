# Nvcc spends longer on its own headers than on most of our files, so it gets them in batches.
# The files of one op share a namespace, and would clash in a batch. They are dealt out in turn,
# which keeps them apart as long as no op has more files than there are batches.
set(BATCH_COUNT 8)

# Writes .cu files that include the further arguments, and sets `result` to their paths.
function(write_batches result)
  set(index 0)
  foreach(source ${ARGN})
    string(APPEND includes_${index} "#include \"${source}\"\n")
    math(EXPR index "(${index} + 1) % ${BATCH_COUNT}")
  endforeach()
  set(batches "")
  math(EXPR last "${BATCH_COUNT} - 1")
  foreach(index RANGE ${last})
    set(batch ${PROJECT_BINARY_DIR}/batches/cuda_${index}.cu)
    file(CONFIGURE OUTPUT ${batch} CONTENT "${includes_${index}}" @ONLY)
    list(APPEND batches ${batch})
  endforeach()
  set(${result} ${batches} PARENT_SCOPE)
endfunction()
