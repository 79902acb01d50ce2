// activation(A B + bias + residual), or activation(A B) * (A B2), for each matrix of a batch. The operands have 16
// bits, or 8 bits and scales. TMA reads zeros beyond the edges, so ragged sizes need no code.
#include "hopper_mainloop.cuh"

struct MatrixWalk {
  const TensorMap& a;
  int row, k, plane;

  INLINE void seek(Tile tile, int panel, const BlockWork&) {
    row = tile.row;
    k = panel * PANEL_K;
    plane = tile.batch;
  }
  INLINE void load_a(u32 to, u32 barrier, const BlockWork& work) const {
    load_panel<TILE_M, A_K_CONTIGUOUS, MULTICAST_A>(to, a, barrier, row, k, plane, work.a_share());
  }
  INLINE void advance() { k += PANEL_K; }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1)
hopper_matmul(const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b,
              const __grid_constant__ TensorMap out_map, const __grid_constant__ TensorMap out_tail,
              const __grid_constant__ TensorMap residual_map, const __grid_constant__ TensorMap residual_tail,
              Element* out, const Element* bias, const Element* residual, ResidualStrides strides, Matmul matmul,
              u32 settled, const __grid_constant__ TensorMap b2, const __grid_constant__ TensorMap b3,
              const Element* bias2, const Element* bias3, Joins joins, const float* a_scale, const float* b_scale,
              const float* b2_scale, ScaleLayout layout) {
  const Output output{{out_map, out_tail}, {residual_map, residual_tail}, out, bias, residual, strides,
                      bias2, bias3, joins};
  multiply(MatrixWalk{a}, {b, b2, b3, settled, joins}, {a_scale, b_scale, b2_scale, layout}, output, matmul);
}
