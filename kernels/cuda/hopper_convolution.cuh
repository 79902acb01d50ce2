// The entry of a Hopper convolution. A kernel includes it last, having defined:
//   ENTRY     Its name.
//   Walk      How it gathers the windows; see hopper_producer.cuh.
//   Geometry  Its last parameter, which the walk starts from.
#pragma once
#include "hopper_mainloop.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, 1)
ENTRY(const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap weight,
      const __grid_constant__ TensorMap out_map, const __grid_constant__ TensorMap out_tail,
      const __grid_constant__ TensorMap residual_map, const __grid_constant__ TensorMap residual_tail,
      Element* out, const Element* bias, const Element* residual, ResidualStrides strides, Matmul matmul,
      u32 settled, Geometry geometry) {
  const Output output{{out_map, out_tail}, {residual_map, residual_tail}, out, bias, residual, strides};
  multiply(Walk{x, geometry}, {weight, weight, weight, settled}, {}, output, matmul);
}
