// y = x Wᵀ in vector registers, written once over an instruction set `V`. Beside what decoding.h asks, it supplies:
//
//   kTileHeight, kTileWidth      activation rows and weight rows whose sums fit in the registers
//   kBlockGroups, kBatchRows     columns of a decoded panel, and activation rows that meet it; for the L1 and L2 caches
//   Zero, Load, Store, Fma
//   Fold(Vec[16 / kWidth])       the 16 partial sums, folded in halves
//   DecodesAgain(format, rows)   whether decoding weights anew for each tile beats storing a panel of them
//
// An output has 16 partial sums. Each step of a group adds one lane to each by a fused multiply-add, and at the end
// they are folded in halves: 16 to 8, 4, 2, 1. Both loops below keep that order, so either may be chosen.
#pragma once

#include "decoding.h"

namespace k3 {
namespace {

template <class V, Format F>
struct Product : Decoder<V, F> {
  using Base = Decoder<V, F>;
  using Base::groups, Base::whole_groups, Base::kGroupBytes, Base::kParts, Base::RowAt;
  using Vec = typename V::Vec;
  using Group = typename Base::Group;
  using Row = typename Base::Row;
  static constexpr int kSteps = V::kSteps, kGroupLanes = kSteps * kLanes, kHigh = V::kTileHeight, kWide = V::kTileWidth;
  static constexpr int kStreamGroups = 512;  // beyond this, a tile of activations outgrows the L2 cache
  static_assert(kBandRows * V::kBatchRows * kLanes <= kScratchFloats);
  static_assert(V::kBatchRows % kHigh == 0 && kBandRows % kWide == 0);

  struct Output {
    float* y;
    int64_t first, stride;
    K3_INLINE float& At(int64_t m, int64_t row) const { return y[m * stride + row - first]; }
    K3_INLINE Output From(int64_t m) const { return {y + m * stride, first, stride}; }
  };

  void Run(const void* packed, int64_t rows, int64_t begin, int64_t end, float* y, float* scratch) const {
    const float* x = static_cast<const float*>(packed);  // [tile][step][row of the tile][lane]
    const Output out = {y, begin, end - begin};
    if (rows <= kHigh) return StreamOf<kHigh>(rows, x, begin, end, out);
    if (groups > kStreamGroups || !V::DecodesAgain(F, rows)) return Blocked(x, rows, begin, end, out, scratch);
    for (int64_t band = begin; band < end; band += kBandRows) {
      for (int64_t m = 0; m < rows; m += kHigh) {
        StreamOf<kHigh>(Min(kHigh, rows - m), x + m * groups * kGroupLanes, band, Min(band + kBandRows, end),
                        out.From(m));
      }
    }
  }

  K3_INLINE float Finish(const Vec (&sums)[kParts], int64_t row) const { return V::Fold(sums) * this->RowScale(row); }

  template <int kRows>
  void StreamOf(int rows, const float* x, int64_t begin, int64_t end, Output out) const {
    if constexpr (kRows > 1) {
      if (rows < kRows) return StreamOf<kRows - 1>(rows, x, begin, end, out);
    }
    Stream<kRows>(x, begin, end, out);
  }

  // A few rows: weights go from memory through the registers, once.
  template <int kRows>
  void Stream(const float* x, int64_t begin, int64_t end, Output out) const {
    constexpr int kFit = kHigh * kWide / (kRows * kParts);
    constexpr int kAbreast = kFit >= 4 ? 4 : kFit >= 2 ? 2 : 1;
    // Each of the rows taken abreast walks its own stretch of memory, which the prefetchers can follow.
    const int64_t stretch = CeilDiv(end - begin, kAbreast);
    for (int64_t first = begin; first < begin + stretch; ++first) {
      Row rows[kAbreast];
      Vec sums[kAbreast][kRows][kParts];
      K3_UNROLL for (int r = 0; r < kAbreast; ++r) {
        rows[r] = RowAt(first + r * stretch);
        K3_UNROLL for (int m = 0; m < kRows; ++m) K3_UNROLL for (int p = 0; p < kParts; ++p) sums[r][m][p] = V::Zero();
      }
      for (int64_t group = 0; group < whole_groups; ++group) {
        K3_UNROLL for (int r = 0; r < kAbreast; ++r) {
          Group decoded;
          __builtin_prefetch(rows[r].codes + group * kGroupBytes + 1024);
          this->DecodeWhole(rows[r], group, decoded);
          AddGroup<kRows>(decoded, x + group * kGroupLanes * kRows, sums[r]);
        }
      }
      K3_UNROLL for (int r = 0; r < kAbreast; ++r) {
        if (F != kMXFP4 && whole_groups < groups) {
          Group decoded;
          this->Decode(rows[r], whole_groups, decoded);
          AddGroup<kRows>(decoded, x + whole_groups * kGroupLanes * kRows, sums[r]);
        }
        const int64_t row = first + r * stretch;
        if (row < end) K3_UNROLL for (int m = 0; m < kRows; ++m) out.At(m, row) = Finish(sums[r][m], row);
      }
    }
  }

  template <int kRows>
  static K3_INLINE void AddGroup(const Group& decoded, const float* x, Vec (&sums)[kRows][kParts]) {
    K3_UNROLL for (int step = 0; step < kSteps; ++step) K3_UNROLL for (int m = 0; m < kRows; ++m) {
      K3_UNROLL for (int p = 0; p < kParts; ++p) {
        sums[m][p] = V::Fma(decoded[step][p], V::Load(x + (step * kRows + m) * kLanes + p * V::kWidth), sums[m][p]);
      }
    }
  }

  // Many rows: a panel of weights is decoded once into the L1 cache and meets every tile of activations.
  void Blocked(const float* x, int64_t x_rows, int64_t begin, int64_t end, Output out, float* scratch) const {
    alignas(64) float panel[V::kBlockGroups * kWide * kGroupLanes];
    for (int64_t top = 0; top < x_rows; top += V::kBatchRows) {
      const int64_t height = Min(V::kBatchRows, x_rows - top);
      for (int64_t band = begin; band < end; band += kBandRows) {
        const int64_t band_end = Min(band + kBandRows, end);
        for (int64_t group = 0; group < groups; group += V::kBlockGroups) {
          const int64_t count = Min(V::kBlockGroups, groups - group);
          for (int64_t row = band; row < band_end; row += kWide) {
            DecodePanel(row, group, count, panel);
            float* sums = scratch + (row - band) * height * kLanes;
            // While a tile computes, it fetches one row of the next panel.
            const bool last_panel = row + kWide >= band_end, last_block = group + count == groups;
            const int64_t next_row = last_panel && !last_block ? band : row + kWide;
            const int64_t next_group = !last_panel ? group : last_block ? 0 : group + count;
            for (int64_t m = 0; m < height; m += kHigh) {
              const uint8_t* next = RowAt(next_row + m / kHigh % kWide).codes + next_group * kGroupBytes;
              const int rows = Min(kHigh, height - m);
              const float* tile = x + ((top + m) * groups + group * rows) * kGroupLanes;
              TileOf<kHigh>(rows, panel, tile, kSteps * count, group == 0, sums + m * kWide * kLanes, next);
            }
          }
        }
        FinishBand(scratch, band, band_end, height, out.From(top));
      }
    }
  }

  K3_INLINE void DecodePanel(int64_t first, int64_t group, int64_t count, float* panel) const {
    for (int r = 0; r < kWide; ++r) {
      const Row row = RowAt(first + r);
      for (int64_t g = 0; g < count; ++g) {
        Group decoded;
        this->Decode(row, group + g, decoded);
        K3_UNROLL for (int step = 0; step < kSteps; ++step) K3_UNROLL for (int p = 0; p < kParts; ++p) {
          V::Store(panel + ((kSteps * g + step) * kWide + r) * kLanes + p * V::kWidth, decoded[step][p]);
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
      panel += kWide * kLanes, x += kRows * kLanes, next += kGroupBytes / kSteps;
    } while (--steps);
    K3_UNROLL for (int m = 0; m < kRows; ++m) K3_UNROLL for (int r = 0; r < kWide; ++r) {
      V::Store(saved + (m * kWide + r) * kLanes, sums[m][r]);
    }
  }

  void FinishBand(const float* scratch, int64_t band, int64_t band_end, int64_t height, Output out) const {
    for (int64_t m = 0; m < height; ++m) {
      for (int64_t r = 0; r < band_end - band; ++r) {
        const float* saved = scratch + ((r / kWide * height + m) * kWide + r % kWide) * kLanes;
        Vec sums[kParts];
        K3_UNROLL for (int p = 0; p < kParts; ++p) sums[p] = V::Load(saved + p * V::kWidth);
        out.At(m, band + r) = Finish(sums, band + r);
      }
    }
  }
};

template <class V>
void PackTile(Format format, const float* const* rows, int count, int64_t columns, void* tile) {
  for (int64_t group = 0; group * kGroup < columns; ++group) {
    for (int m = 0; m < count; ++m) {
      float* target = static_cast<float*>(tile) + (group * V::kSteps * count + m) * kLanes;
      if constexpr (V::kSteps == 2) {
        ReadGroup(format, rows[m], group, columns, target, target + count * kLanes);
      } else {
        float first[kLanes], second[kLanes];
        ReadGroup(format, rows[m], group, columns, first, second);
        V::Store(target, V::Pair(V::Load(first), V::Load(second)));
      }
    }
  }
}

template <class V>
constexpr Method kVectorMethod = {V::kTileHeight, V::kSteps * kLanes * 4, PackTile<V>, ForFormat<Product, V>};

}  // namespace
}  // namespace k3
