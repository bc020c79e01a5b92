// The gradient of deformable attention's value on CUDA.
#pragma once

#include "deformable_attention/cuda_levels.cuh"

namespace pyops::deformable_attention {

// `problem.output` must have vector rows.
void write_value_gradient(const Problem& problem, const LevelTable& levels, Context& context);

}  // namespace pyops::deformable_attention
