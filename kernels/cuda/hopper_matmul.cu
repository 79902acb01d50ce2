// activation(A B + bias) for each matrix of a batch, in 16-bit types with float32 accumulators.
// TMA reads zeros beyond the edges, so ragged sizes need no code.
#include "hopper_mainloop.cuh"

struct MatrixWalk {
  const TensorMap& a;
  int row, k, plane;

  INLINE void seek(Tile tile, int panel, const BlockWork&) {
    row = tile.row;
    k = panel * PANEL;
    plane = tile.batch;
  }
  INLINE void load_a(u32 to, u32 barrier, const BlockWork& work) const {
    load_panel<TILE_M, A_K_CONTIGUOUS, MULTICAST_A>(to, a, barrier, row, k, plane, work);
  }
  INLINE void advance() { k += PANEL; }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1)
hopper_matmul(const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b,
              const __grid_constant__ TensorMap out_map, Element* out, const Element* bias, Matmul matmul) {
  multiply(MatrixWalk{a}, b, Output{out_map, out, bias}, matmul);
}
