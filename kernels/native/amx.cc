// The product on Intel's matrix tiles, which multiply bf16 and add in float32.
//
// A float32 activation is the exact sum of three bf16, which gives float32's accuracy. They take three rows of a tile,
// whose sums are added at the end. So up to five activations cost what one does.
// Weights are the left operand, whose layout is theirs already. So the sums come out transposed.
// In the transposed product they are the right operand, which only takes interleaving each two of their rows.
#include "pairs512.h"

#include "decoding.h"

namespace k3 {
namespace {

constexpr int kTile = 16, kTileFloats = kTile * kLanes, kRowBytes = 64;
using Vec = __m512;

// Four perfect shuffles.
K3_INLINE void Transpose(Vec (&rows)[kTile]) {
  const __m512i low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
  const __m512i high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
  K3_UNROLL for (int round = 0; round < 4; ++round) {
    Vec shuffled[kTile];
    K3_UNROLL for (int i = 0; i < 8; ++i) {
      shuffled[2 * i] = _mm512_permutex2var_ps(rows[i], low, rows[i + 8]);
      shuffled[2 * i + 1] = _mm512_permutex2var_ps(rows[i], high, rows[i + 8]);
    }
    K3_UNROLL for (int i = 0; i < kTile; ++i) rows[i] = shuffled[i];
  }
}

// Removes the leading bf16 from `rest`, and returns it.
K3_INLINE Vec TakeTerm(Vec& rest) {
  const Vec term = _mm512_castsi512_ps(_mm512_castps_si512(rest) & _mm512_set1_epi32(0xffff0000));
  rest -= term;
  return term;
}

enum Side { kLeft, kRight };

// For up to 16 activations, each of which is kTerms consecutive rows. As the right operand they are
// [tile][group][pair of columns][row], and as the left one [tile][group][row][pair of columns].
template <int kTerms, Side kSide>
void PackTerms(Format format, const float* const* rows, int count, int64_t columns, void* tiles) {
  const int64_t groups = CeilDiv(columns, kGroup), used = CeilDiv(kTerms * count, kTile);
  for (int64_t group = 0; group < groups; ++group) {
    Vec terms[kTerms][kTile];
    for (int row = kTerms * count; row < used * kTile; ++row) terms[row / kTile][row % kTile] = _mm512_setzero_ps();
    for (int m = 0; m < count; ++m) {
      float first[kLanes] = {}, second[kLanes] = {};
      ReadGroup(kSide == kLeft ? kBF16 : format, rows[m], group, columns, first, second);
      Vec rest[] = {_mm512_loadu_ps(first), _mm512_loadu_ps(second)};
      for (int row = kTerms * m; row < kTerms * (m + 1); ++row) {
        terms[row / kTile][row % kTile] = Pairs512::Pair(TakeTerm(rest[0]), TakeTerm(rest[1]));
      }
    }
    for (int tile = 0; tile < used; ++tile) {
      Vec* target = static_cast<Vec*>(tiles) + (tile * groups + group) * kTile;
      if (kSide == kRight) Transpose(terms[tile]);
      K3_UNROLL for (int i = 0; i < kTile; ++i) target[i] = terms[tile][i];
    }
  }
}

// Tiles 0 to 3 hold sums, 4 and 5 weights, 6 and 7 activations.
struct Tiles {
  Tiles() {
    alignas(64) uint8_t shapes[64] = {1};
    for (int tile = 0; tile < 8; ++tile) shapes[16 + 2 * tile] = kRowBytes, shapes[48 + tile] = kTile;
    Fence(shapes);
    _tile_loadconfig(shapes);
  }
  ~Tiles() { _tile_release(); }

  // GCC does not know that the tile instructions touch memory.
  static K3_INLINE void Fence(const void* memory) { asm volatile("" : : "r"(memory) : "memory"); }
};

K3_INLINE void ClearSums() {
  _tile_zero(0);
  _tile_zero(1);
  _tile_zero(2);
  _tile_zero(3);
}

K3_INLINE void LoadSums(const float* sums, bool two) {
  _tile_loadd(0, sums, kRowBytes);
  _tile_loadd(1, sums + kTileFloats, kRowBytes);
  if (!two) return;
  _tile_loadd(2, sums + 2 * kTileFloats, kRowBytes);
  _tile_loadd(3, sums + 3 * kTileFloats, kRowBytes);
}

K3_INLINE void StoreSums(float* sums, bool two) {
  _tile_stored(0, sums, kRowBytes);
  _tile_stored(1, sums + kTileFloats, kRowBytes);
  if (!two) return;
  _tile_stored(2, sums + 2 * kTileFloats, kRowBytes);
  _tile_stored(3, sums + 3 * kTileFloats, kRowBytes);
}

// A group of a panel's 32 rows meets one tile of activations, or two.
// If `kPassing`, the activations are kept out of the L1 cache, which the weights fill.
template <bool kPassing = false>
K3_INLINE void AddGroup(const float* weights, const float* x, int64_t x_stride, bool two) {
  if (kPassing) _tile_stream_loadd(6, x, kRowBytes);
  else _tile_loadd(6, x, kRowBytes);
  _tile_loadd(4, weights, kRowBytes);
  _tile_dpbf16ps(0, 4, 6);
  _tile_loadd(5, weights + kTileFloats, kRowBytes);
  _tile_dpbf16ps(1, 5, 6);
  if (!two) return;
  if (kPassing) _tile_stream_loadd(7, x + x_stride, kRowBytes);
  else _tile_loadd(7, x + x_stride, kRowBytes);
  _tile_dpbf16ps(2, 4, 7);
  _tile_dpbf16ps(3, 5, 7);
}

// One tile of activations, or two, meets a group of columns of 32 rows of weights.
// The weights are kept out of the L1 cache, which the activations fill.
K3_INLINE void AddTransposed(const float* weights, const float* x, int64_t x_stride, bool two) {
  _tile_loadd(6, x, kRowBytes);
  _tile_stream_loadd(4, weights, kRowBytes);
  _tile_dpbf16ps(0, 6, 4);
  _tile_stream_loadd(5, weights + kTileFloats, kRowBytes);
  _tile_dpbf16ps(1, 6, 5);
  if (!two) return;
  _tile_loadd(7, x + x_stride, kRowBytes);
  _tile_dpbf16ps(2, 7, 4);
  _tile_dpbf16ps(3, 7, 5);
}

template <int kTerms>
struct Terms : Pairs512 {
  static constexpr int kCount = kTerms;
};

// A panel is 32 rows of weights. All three loops add its groups in order, so any may be chosen.
template <class V, Format F>
struct TileProduct : Decoder<V, F> {
  using Base = Decoder<V, F>;
  using Base::groups, Base::kGroupBytes;
  static constexpr int kTerms = V::kCount, kPanels = 8, kBlockGroups = 32, kPassingTiles = 8;
  static constexpr int kGroupFloats = 2 * kTileFloats, kBlockFloats = kPanels * kBlockGroups * kGroupFloats;
  static_assert(kBandRows == 2 * kTile && kBlockFloats + kTerms * kBandFloats <= kScratchFloats);

  const int64_t x_stride = groups * kTileFloats;

  void Run(const void* packed, int64_t rows, int64_t begin, int64_t end, float* y, float* scratch) const {
    const Tiles tiles;
    const float* x = static_cast<const float*>(packed);
    const int64_t x_tiles = CeilDiv(kTerms * rows, kTile);
    const int64_t band_rows = (x_tiles <= kPassingTiles ? 1 : kPanels) * kBandRows;
    float* sums = scratch + kBlockFloats;  // [panel][tile of x][half of the panel]
    for (int64_t band = begin; band < end; band += band_rows) {
      const int64_t band_end = Min(band + band_rows, end);
      if (x_tiles <= 2) Stream<8>(x, x_tiles == 2, band, scratch, sums);
      else if (x_tiles <= kPassingTiles) Passing<16>(x, x_tiles, band, scratch, sums);
      else Blocked(x, x_tiles, band, CeilDiv(band_end - band, kBandRows), scratch, sums);
      Tiles::Fence(sums);
      Finish(sums, rows, band, band_end, y + band - begin, end - begin);
    }
  }

  // A few rows: the sums stay in their tiles, and each run of groups is multiplied while the next is decoded.
  template <int kRun>
  void Stream(const float* x, bool two, int64_t band, float* runs, float* sums) const {
    constexpr int kShare = kBandRows / kRun;
    ClearSums();
    for (int64_t next = 0; next < groups + kRun; next += kRun) {
      float* filling = runs + next / kRun % 2 * kRun * kGroupFloats;
      const float* filled = runs + (next / kRun + 1) % 2 * kRun * kGroupFloats;
      for (int step = 0; step < kRun; ++step) {
        for (int r = step * kShare; r < (step + 1) * kShare && next < groups; ++r) {
          DecodeRow<kRun>(band + r, next, kBandRows, filling + r * kLanes);
        }
        Tiles::Fence(runs);
        if (const int64_t group = next - kRun + step; group >= 0 && group < groups) {
          AddGroup(filled + step * kGroupFloats, x + group * kTileFloats, x_stride, two);
        }
      }
    }
    StoreSums(sums, two);
  }

  // Some rows, as an expert has: a run of one panel is decoded into the L1 cache, and all the activations pass it.
  template <int kRun>
  void Passing(const float* packed, int64_t x_tiles, int64_t band, float* run, float* sums) const {
    for (int64_t group = 0; group < groups; group += kRun) {
      for (int r = 0; r < kBandRows; ++r) DecodeRow<kRun>(band + r, group, kBandRows, run + r * kLanes);
      Tiles::Fence(run);
      for (int64_t tile = 0; tile < x_tiles; tile += 2) {
        const float* x = packed + tile * x_stride + group * kTileFloats;
        const bool two = tile + 1 < x_tiles;
        group ? LoadSums(sums + tile * kGroupFloats, two) : ClearSums();
        for (int64_t g = 0; g < Min(kRun, groups - group); ++g) {
          AddGroup<true>(run + g * kGroupFloats, x + g * kTileFloats, x_stride, two);
        }
        StoreSums(sums + tile * kGroupFloats, two);
      }
      Tiles::Fence(sums);
    }
  }

  // Many rows: a block of panels is decoded into the L2 cache, and meets each pair of activation tiles in turn.
  void Blocked(const float* packed, int64_t x_tiles, int64_t band, int64_t panels, float* block, float* sums) const {
    for (int64_t group = 0; group < groups; group += kBlockGroups) {
      for (int64_t r = 0; r < panels * kBandRows; ++r) {
        float* target = block + r / kBandRows * kBlockGroups * kGroupFloats + r % kBandRows * kLanes;
        DecodeRow<kBlockGroups>(band + r, group, panels * kBandRows, target);
      }
      Tiles::Fence(block);
      const int64_t count = Min(kBlockGroups, groups - group), lines = CeilDiv(kTile, panels);
      for (int64_t tile = 0; tile < x_tiles; tile += 2) {
        const float* x = packed + tile * x_stride + group * kTileFloats;
        // The next pair is fetched along the way.
        const float* next = x + (tile + 2 < x_tiles ? 2 * x_stride : count * kTileFloats - tile * x_stride);
        const bool two = tile + 1 < x_tiles;
        for (int64_t panel = 0; panel < panels; ++panel) {
          float* own = sums + (panel * x_tiles + tile) * kGroupFloats;
          group ? LoadSums(own, two) : ClearSums();
          for (int64_t g = 0; g < count; ++g) {
            AddGroup(block + (panel * kBlockGroups + g) * kGroupFloats, x + g * kTileFloats, x_stride, two);
            for (int64_t line = 0; line < lines; ++line, next += kLanes) {
              __builtin_prefetch(next, 0, 2);
              __builtin_prefetch(next + x_stride, 0, 2);
            }
          }
          StoreSums(own, two);
        }
      }
      Tiles::Fence(sums);
    }
  }

  // kCount groups of a row, as far as it goes. It fetches those that come next: of this row, or of the next band's.
  template <int kCount>
  K3_INLINE void DecodeRow(int64_t row, int64_t group, int64_t band_rows, float* target) const {
    const int64_t ahead = group + (kCount < 16 ? 16 : kCount);
    const auto own = this->RowAt(row), next = ahead < groups ? own : this->RowAt(row + band_rows);
    const int64_t next_group = ahead < groups ? ahead : (ahead - groups) / kCount * kCount;
    K3_UNROLL for (int at = 0; at < kCount * kGroupBytes; at += 64) {
      __builtin_prefetch(next.codes + next_group * kGroupBytes + at + 63, 0, 2);
    }
    if (F == kMXFP4) __builtin_prefetch(next.scales + next_group + kCount, 0, 2);
    typename Base::Group decoded;
    if (group + kCount <= this->whole_groups) {
      K3_UNROLL for (int g = 0; g < kCount; ++g) {
        this->DecodeWhole(own, group + g, decoded);
        V::Store(target + g * kGroupFloats, decoded[0][0]);
      }
      return;
    }
    for (int64_t g = 0; g < Min(kCount, groups - group); ++g) {
      this->Decode(own, group + g, decoded);
      V::Store(target + g * kGroupFloats, decoded[0][0]);
    }
  }

  void Finish(const float* sums, int64_t rows, int64_t band, int64_t end, float* y, int64_t y_stride) const {
    const int64_t x_tiles = CeilDiv(kTerms * rows, kTile);
    for (int64_t r = 0; band + r < end; r += kTile) {
      const int64_t count = Min(kTile, end - band - r);
      float scales[kTile] = {};
      for (int i = 0; i < count; ++i) scales[i] = this->RowScale(band + r + i);
      for (int64_t top = 0; top < rows; top += kTile) {
        Vec values[kTerms][kTile];
        for (int64_t tile = kTerms * top / kTile, n = 0; n < kTerms && tile < x_tiles; ++tile, ++n) {
          const float* own = sums + ((r / kBandRows * x_tiles + tile) * 2 + r / kTile % 2) * kTileFloats;
          K3_UNROLL for (int i = 0; i < kTile; ++i) values[n][i] = V::Load(own + i * kLanes);
          Transpose(values[n]);
        }
        const auto row = [&](int64_t n) { return values[n / kTile][n % kTile]; };
        for (int64_t m = 0; m < Min(kTile, rows - top); ++m) {
          const Vec sum = kTerms == 1 ? row(m) : row(3 * m) + (row(3 * m + 1) + row(3 * m + 2));
          _mm512_mask_storeu_ps(y + (top + m) * y_stride + r, (1 << count) - 1, sum * V::Load(scales));
        }
      }
    }
  }
};

// y = x W, for a strip of W's columns. A step is 32 of its rows, and each output adds the steps in order.
// A block of steps is decoded into the L2 cache, and meets each pair of activation tiles in turn.
template <class V, Format F>
struct TransposedTileProduct : Decoder<V, F> {
  using Base = Decoder<V, F>;
  static constexpr int kTerms = V::kCount, kBlockSteps = 16, kRowsAhead = 16;
  static constexpr int kStepFloats = 2 * kTileFloats, kBlockFloats = kStripGroups * kBlockSteps * kStepFloats;
  static_assert(kBlockFloats + kTerms * kTransposedRows * kStripGroups * kGroup <= kScratchFloats);

  const int64_t steps = CeilDiv(this->w.rows, kGroup), x_stride = steps * kTileFloats;

  void Run(const void* packed, int64_t rows, int64_t begin, int64_t end, float* y, float* scratch) const {
    const Tiles tiles;
    const int64_t x_tiles = CeilDiv(kTerms * rows, kTile), first = begin / kGroup, count = CeilDiv(end - begin, kGroup);
    float* block = scratch;                // [group][step][half of the group][pair of rows][column]
    float* sums = scratch + kBlockFloats;  // [group][tile of x][half of the group][row][column]
    for (int64_t step = 0; step < steps; step += kBlockSteps) {
      const int64_t depth = Min(kBlockSteps, steps - step);
      for (int64_t pair = 0; pair < depth * kTile; ++pair) {
        DecodePair(step * kGroup + 2 * pair, first, count, block + pair / kTile * kStepFloats + pair % kTile * kLanes);
      }
      Tiles::Fence(block);
      for (int64_t tile = 0; tile < x_tiles; tile += 2) {
        const float* x = static_cast<const float*>(packed) + tile * x_stride + step * kTileFloats;
        // The next pair is fetched along the way.
        const float* next = x + (tile + 2 < x_tiles ? 2 * x_stride : depth * kTileFloats - tile * x_stride);
        const int64_t lines = CeilDiv(kTile, count);
        const bool two = tile + 1 < x_tiles;
        for (int64_t g = 0; g < count; ++g) {
          float* own = sums + (g * x_tiles + tile) * kStepFloats;
          step ? LoadSums(own, two) : ClearSums();
          for (int64_t s = 0; s < depth; ++s) {
            AddTransposed(block + (g * kBlockSteps + s) * kStepFloats, x + s * kTileFloats, x_stride, two);
            for (int64_t line = 0; line < lines; ++line, next += kLanes) {
              __builtin_prefetch(next, 0, 2);
              __builtin_prefetch(next + x_stride, 0, 2);
            }
          }
          StoreSums(own, two);
        }
      }
      Tiles::Fence(sums);
    }
    for (int64_t g = 0; g < count; ++g) {
      const int64_t width = Min(kGroup, end - begin - g * kGroup);
      Finish(sums + g * x_tiles * kStepFloats, rows, width, y + g * kGroup, end - begin);
    }
  }

  // `count` groups of two rows. The hardware fetches nothing ahead here, since a strip's rows lie far apart.
  K3_INLINE void DecodePair(int64_t row, int64_t first, int64_t count, float* target) const {
    for (int r = 0; r < 2; ++r) {
      const auto next = this->RowAt(row + kRowsAhead + r);
      for (int64_t at = 0; at < count * Base::kGroupBytes + 63; at += 64) {
        __builtin_prefetch(next.codes + first * Base::kGroupBytes + at, 0, 2);
      }
      if (F == kMXFP4) __builtin_prefetch(next.scales + first, 0, 2);
    }
    const auto upper = this->RowAt(row), lower = this->RowAt(row + 1);
    const __m512i low = _mm512_set1_epi32(0xffff);
    for (int64_t g = 0; g < count; ++g, target += kBlockSteps * kStepFloats) {
      typename Base::Group decoded[2];
      this->Decode(upper, first + g, decoded[0]);
      this->Decode(lower, first + g, decoded[1]);
      const __m512i a = _mm512_castps_si512(decoded[0][0][0]), b = _mm512_castps_si512(decoded[1][0][0]);
      V::Store(target, _mm512_castsi512_ps((a & low) | _mm512_slli_epi32(b, 16)));
      V::Store(target + kTileFloats, _mm512_castsi512_ps(_mm512_srli_epi32(a, 16) | (b & ~low)));
    }
  }

  // A group's columns, of which the first `width` exist.
  static void Finish(const float* sums, int64_t rows, int64_t width, float* y, int64_t y_stride) {
    const __m512i front = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
    const __m512i back = _mm512_add_epi32(front, _mm512_set1_epi32(8));
    const uint32_t existing = (uint64_t{1} << width) - 1;
    for (int64_t m = 0; m < rows; ++m, y += y_stride) {
      Vec halves[2];
      for (int half = 0; half < 2; ++half) {
        const auto row = [&](int64_t n) {
          return V::Load(sums + n / kTile * kStepFloats + half * kTileFloats + n % kTile * kLanes);
        };
        halves[half] = kTerms == 1 ? row(m) : row(3 * m) + (row(3 * m + 1) + row(3 * m + 2));
      }
      const Vec left = IsInterleaved(F) ? _mm512_permutex2var_ps(halves[0], front, halves[1]) : halves[0];
      const Vec right = IsInterleaved(F) ? _mm512_permutex2var_ps(halves[0], back, halves[1]) : halves[1];
      _mm512_mask_storeu_ps(y, existing, left);
      _mm512_mask_storeu_ps(y + kLanes, existing >> kLanes, right);
    }
  }
};

template <int kTerms>
constexpr Method kTileMethod = {kTile, kTerms * kRowBytes, PackTerms<kTerms, kRight>,
                                ForFormat<TileProduct, Terms<kTerms>>};

template <int kTerms>
constexpr Method kTransposedMethod = {kTile, kTerms * kRowBytes, PackTerms<kTerms, kLeft>,
                                      ForFormat<TransposedTileProduct, Terms<kTerms>>};

}  // namespace

InstructionSet Amx() {
  Pairs512::FillTable();
  InstructionSet set = Avx512();
  set.name = "amx";
  set.exact[kBF16] = set.exact[kInt8] = set.exact[kMXFP4] = kTileMethod<3>;
  set.rounded[kBF16] = set.rounded[kInt8] = set.rounded[kMXFP4] = kTileMethod<1>;
  set.exact_transposed = kTransposedMethod<3>;
  set.rounded_transposed = kTransposedMethod<1>;
  return set;
}

}  // namespace k3
