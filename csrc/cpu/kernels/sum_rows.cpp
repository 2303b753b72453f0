#include "cpu/kernels/entry_points.h"
#include "cpu/kernels/tiles.h"

namespace sl::cpu::SL_ISA {

// Adds up rows of `matrix`, in order, into the same columns of one row of its Sum type. Those start
// as `zero`.
void sum_rows(const Matrix& matrix, Range rows, Range columns, double zero, void* sums) {
  with_real_type(matrix.type, [&]<class T>(T) {
    const Stretches<T, 8> tiles(columns);
    for (int64_t number = 0; number < tiles.count(); ++number) {
      const int64_t first = tiles[number].begin;
      with_tile<T, 8>(tiles[number].size(), [&]<class Shape>(Shape tile) {
        typename Shape::Sums total;
        SL_UNROLL
        for (int i = 0; i < Shape::kSize; ++i)
          total.v[i] = Shape::spread(static_cast<Sum<T>>(zero));
        for (int64_t row = rows.begin; row < rows.end; ++row) {
          SL_UNROLL
          for (int i = 0; i < Shape::kSize; ++i)
            total.v[i] += tile.read(matrix.row<T>(row) + first, i);
        }
        SL_UNROLL
        for (int i = 0; i < Shape::kSize; ++i)
          tile.write(static_cast<Sum<T>*>(sums) + first, i, total.v[i]);
      });
    }
  });
}

}  // namespace sl::cpu::SL_ISA
