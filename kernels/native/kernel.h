// The product, written once over an instruction set `V`, which supplies:
//
//   Vec, kWidth                  a register and its number of floats
//   kTileHeight, kTileWidth      activation rows and weight rows whose sums fit in the registers
//   kBlockGroups, kBatchRows     columns of a decoded panel, and activation rows that meet it; for the L1 and L2 caches
//   Zero, Load, Store, Fma
//   Fold(Vec[16 / kWidth])       the 16 partial sums, folded in halves
//   Decode<F>(codes, scale, w)   a group of 32 weights as w[step][part]
//   DecodesAgain(format, rows)   whether decoding weights anew for each tile beats storing a panel of them
//
// Everything here has internal linkage, and calls nothing inline from the standard library: the linker
// could otherwise give a copy compiled for AVX-512 to a caller on a CPU without it.
#pragma once

#include <cstring>

#include "product.h"

#define K3_INLINE inline __attribute__((always_inline))
#define K3_UNROLL _Pragma("GCC unroll 16")

namespace k3 {
namespace {

constexpr int64_t Min(int64_t a, int64_t b) { return a < b ? a : b; }

template <class V, Format F>
struct Kernel {
  using Vec = typename V::Vec;
  static constexpr int kParts = kLanes / V::kWidth;
  static constexpr int kWide = V::kTileWidth;
  static constexpr int kGroupBytes = F == kF32 ? 128 : F == kBF16 ? 64 : F == kInt8 ? 32 : 16;
  static constexpr int kBlockGroups = V::kBlockGroups, kBatchRows = V::kBatchRows;
  static constexpr int kStreamColumns = 16384;  // beyond this, a tile of activations outgrows the L2 cache

  const Matrix& w;
  const int64_t row_bytes = w.columns * kGroupBytes / kGroup;
  const int64_t whole_groups = w.columns / kGroup;
  const int64_t groups = (w.columns + kGroup - 1) / kGroup;

  struct Row {
    const uint8_t *codes, *scales;
  };

  // Rows past the last repeat it, so that the loops need no edge case; their results are not stored.
  K3_INLINE Row RowAt(int64_t row) const {
    row = Min(row, w.rows - 1);
    return {w.codes + row * row_bytes, F == kMXFP4 ? w.scales + row * groups : nullptr};
  }

  K3_INLINE void DecodeWhole(Row row, int64_t group, Vec (&out)[2][kParts]) const {
    V::template Decode<F>(row.codes + group * kGroupBytes, F == kMXFP4 ? row.scales[group] : 0, out);
  }

  K3_INLINE void DecodeTail(Row row, Vec (&out)[2][kParts]) const {
    uint8_t padded[kGroupBytes] = {};
    memcpy(padded, row.codes + whole_groups * kGroupBytes, row_bytes - whole_groups * kGroupBytes);
    V::template Decode<F>(padded, 0, out);
  }

  K3_INLINE float Finish(const Vec (&sums)[kParts], int64_t row) const {
    if (F != kInt8) return V::Fold(sums);
    float scale;
    memcpy(&scale, w.scales + row * sizeof scale, sizeof scale);
    return V::Fold(sums) * scale;
  }

  // A few rows: weights go from memory through the registers, once.
  template <int kRows>
  void Stream(const float* x, int64_t begin, int64_t end, float* y) const {
    constexpr int kFit = V::kTileHeight * kWide / (kRows * kParts);
    constexpr int kAbreast = kFit >= 4 ? 4 : kFit >= 2 ? 2 : 1;
    // Each of the rows taken abreast walks its own stretch of memory, which the prefetchers can follow.
    const int64_t stretch = (end - begin + kAbreast - 1) / kAbreast;
    for (int64_t first = begin; first < begin + stretch; ++first) {
      Row rows[kAbreast];
      Vec sums[kAbreast][kRows][kParts];
      K3_UNROLL for (int r = 0; r < kAbreast; ++r) {
        rows[r] = RowAt(first + r * stretch);
        K3_UNROLL for (int m = 0; m < kRows; ++m) K3_UNROLL for (int p = 0; p < kParts; ++p) sums[r][m][p] = V::Zero();
      }
      for (int64_t group = 0; group < whole_groups; ++group) {
        K3_UNROLL for (int r = 0; r < kAbreast; ++r) {
          Vec decoded[2][kParts];
          __builtin_prefetch(rows[r].codes + group * kGroupBytes + 1024);
          DecodeWhole(rows[r], group, decoded);
          AddGroup<kRows>(decoded, x + group * kGroup * kRows, sums[r]);
        }
      }
      K3_UNROLL for (int r = 0; r < kAbreast; ++r) {
        if (F != kMXFP4 && whole_groups < groups) {
          Vec decoded[2][kParts];
          DecodeTail(rows[r], decoded);
          AddGroup<kRows>(decoded, x + whole_groups * kGroup * kRows, sums[r]);
        }
        const int64_t row = first + r * stretch;
        if (row < end) K3_UNROLL for (int m = 0; m < kRows; ++m) y[m * w.rows + row] = Finish(sums[r][m], row);
      }
    }
  }

  template <int kRows>
  static K3_INLINE void AddGroup(const Vec (&decoded)[2][kParts], const float* x, Vec (&sums)[kRows][kParts]) {
    K3_UNROLL for (int step = 0; step < 2; ++step) K3_UNROLL for (int m = 0; m < kRows; ++m) {
      K3_UNROLL for (int p = 0; p < kParts; ++p) {
        sums[m][p] = V::Fma(decoded[step][p], V::Load(x + (step * kRows + m) * kLanes + p * V::kWidth), sums[m][p]);
      }
    }
  }

  // Many rows: a panel of weights is decoded once into the L1 cache and meets every tile of activations.
  void Blocked(const Activations& x, int64_t begin, int64_t end, float* y, float* scratch) const {
    alignas(64) float panel[2 * kBlockGroups * kWide * kLanes];
    for (int64_t top = 0; top < x.rows; top += kBatchRows) {
      const int64_t height = Min(kBatchRows, x.rows - top);
      for (int64_t band = begin; band < end; band += kBandRows) {
        const int64_t band_end = Min(band + kBandRows, end);
        for (int64_t group = 0; group < groups; group += kBlockGroups) {
          const int64_t count = Min(kBlockGroups, groups - group);
          for (int64_t row = band; row < band_end; row += kWide) {
            DecodePanel(row, group, count, panel);
            float* sums = scratch + (row - band) * height * kLanes;
            // While a tile computes, it fetches one row of the next panel.
            const bool last_panel = row + kWide >= band_end, last_block = group + count == groups;
            const int64_t next_row = last_panel && !last_block ? band : row + kWide;
            const int64_t next_group = !last_panel ? group : last_block ? 0 : group + count;
            for (int64_t m = 0; m < height; m += V::kTileHeight) {
              const uint8_t* next = RowAt(next_row + m / V::kTileHeight % kWide).codes + next_group * kGroupBytes;
              const int rows = Min(V::kTileHeight, height - m);
              const float* tile = x.values + ((top + m) * groups + group * rows) * kGroup;
              TileOf<V::kTileHeight>(rows, panel, tile, 2 * count, group == 0, sums + m * kWide * kLanes, next);
            }
          }
        }
        FinishBand(scratch, band, band_end, height, y + top * w.rows);
      }
    }
  }

  K3_INLINE void DecodePanel(int64_t first, int64_t group, int64_t count, float* panel) const {
    for (int r = 0; r < kWide; ++r) {
      const Row row = RowAt(first + r);
      for (int64_t g = 0; g < count; ++g) {
        Vec decoded[2][kParts];
        if (group + g < whole_groups) DecodeWhole(row, group + g, decoded);
        else DecodeTail(row, decoded);
        K3_UNROLL for (int step = 0; step < 2; ++step) K3_UNROLL for (int p = 0; p < kParts; ++p) {
          V::Store(panel + ((2 * g + step) * kWide + r) * kLanes + p * V::kWidth, decoded[step][p]);
        }
      }
    }
  }

  template <int kRows>
  static K3_INLINE void TileOf(int rows, const float* panel, const float* x, int64_t steps, bool fresh, float* saved,
                             const uint8_t* next) {
    if constexpr (kRows > 1) {
      if (rows < kRows) return TileOf<kRows - 1>(rows, panel, x, steps, fresh, saved, next);
    }
    // Partial sums never mix before the fold, so narrow registers take them a part at a time.
    for (int lane = 0; lane < kLanes; lane += V::kWidth) {
      Tile<kRows>(panel + lane, x + lane, steps, fresh, saved + lane, next);
    }
  }

  template <int kRows>
  static K3_INLINE void Tile(const float* panel, const float* x, int64_t steps, bool fresh, float* saved,
                             const uint8_t* next) {
    Vec sums[kRows][kWide];
    K3_UNROLL for (int m = 0; m < kRows; ++m) K3_UNROLL for (int r = 0; r < kWide; ++r) {
      sums[m][r] = fresh ? V::Zero() : V::Load(saved + (m * kWide + r) * kLanes);
    }
    do {
      Vec values[kRows];
      K3_UNROLL for (int m = 0; m < kRows; ++m) values[m] = V::Load(x + m * kLanes);
      K3_UNROLL for (int r = 0; r < kWide; ++r) {
        const Vec weights = V::Load(panel + r * kLanes);
        K3_UNROLL for (int m = 0; m < kRows; ++m) sums[m][r] = V::Fma(weights, values[m], sums[m][r]);
      }
      __builtin_prefetch(next, 0, 2);
      panel += kWide * kLanes, x += kRows * kLanes, next += kGroupBytes / 2;
    } while (--steps);
    K3_UNROLL for (int m = 0; m < kRows; ++m) K3_UNROLL for (int r = 0; r < kWide; ++r) {
      V::Store(saved + (m * kWide + r) * kLanes, sums[m][r]);
    }
  }

  void FinishBand(const float* scratch, int64_t band, int64_t band_end, int64_t height, float* y) const {
    for (int64_t m = 0; m < height; ++m) {
      for (int64_t r = 0; r < band_end - band; ++r) {
        const float* saved = scratch + ((r / kWide * height + m) * kWide + r % kWide) * kLanes;
        Vec sums[kParts];
        K3_UNROLL for (int p = 0; p < kParts; ++p) sums[p] = V::Load(saved + p * V::kWidth);
        y[m * w.rows + band + r] = Finish(sums, band + r);
      }
    }
  }

  template <int kRows>
  void StreamOf(int rows, const float* x, int64_t begin, int64_t end, float* y) const {
    if constexpr (kRows > 1) {
      if (rows < kRows) return StreamOf<kRows - 1>(rows, x, begin, end, y);
    }
    Stream<kRows>(x, begin, end, y);
  }

  void Run(const Activations& x, int64_t begin, int64_t end, float* y, float* scratch) const {
    if (x.rows <= V::kTileHeight) return StreamOf<V::kTileHeight>(x.rows, x.values, begin, end, y);
    if (w.columns > kStreamColumns || !V::DecodesAgain(F, x.rows)) return Blocked(x, begin, end, y, scratch);
    for (int64_t band = begin; band < end; band += kBandRows) {
      for (int64_t m = 0; m < x.rows; m += V::kTileHeight) {
        const float* tile = x.values + m * groups * kGroup;
        StreamOf<V::kTileHeight>(Min(V::kTileHeight, x.rows - m), tile, band, Min(band + kBandRows, end), y + m * w.rows);
      }
    }
  }
};

template <class V>
void MultiplyWith(const Matrix& w, const Activations& x, int64_t begin, int64_t end, float* y, float* scratch) {
  switch (w.format) {
    case kF32: return Kernel<V, kF32>{w}.Run(x, begin, end, y, scratch);
    case kBF16: return Kernel<V, kBF16>{w}.Run(x, begin, end, y, scratch);
    case kInt8: return Kernel<V, kInt8>{w}.Run(x, begin, end, y, scratch);
    case kMXFP4: return Kernel<V, kMXFP4>{w}.Run(x, begin, end, y, scratch);
  }
}

// Sums the squares, along four stretches of memory at once.
template <class V>
float SumSquaresWith(const float* values, int64_t count) {
  constexpr int kAbreast = 4, kParts = kLanes / V::kWidth;
  const int64_t stretch = count / (kAbreast * kLanes) * kLanes;
  typename V::Vec sums[kAbreast][kParts];
  for (auto& parts : sums) for (auto& part : parts) part = V::Zero();
  for (int64_t i = 0; i < stretch; i += kLanes) {
    K3_UNROLL for (int r = 0; r < kAbreast; ++r) {
      __builtin_prefetch(values + r * stretch + i + 256);
      K3_UNROLL for (int p = 0; p < kParts; ++p) {
        const auto loaded = V::Load(values + r * stretch + i + p * V::kWidth);
        sums[r][p] = V::Fma(loaded, loaded, sums[r][p]);
      }
    }
  }
  float total = 0;
  for (auto& parts : sums) total += V::Fold(parts);
  for (int64_t i = kAbreast * stretch; i < count; ++i) total += values[i] * values[i];
  return total;
}

template <class V>
const InstructionSet& Describe(const char* name) {
  static_assert(V::kBatchRows <= kMostBatchRows && V::kBatchRows % V::kTileHeight == 0);
  static_assert(kBandRows % V::kTileWidth == 0);
  V::FillTable();
  static const InstructionSet set = {name, V::kTileHeight, MultiplyWith<V>, SumSquaresWith<V>};
  return set;
}

}  // namespace
}  // namespace k3
