// MXFP4 times int8 activations on AVX2, where decoding to floats takes twice as long as memory does.
//
// Each group of activations is rounded to int8 under a scale of its own. Twice a weight's code value is an integer,
// so a group's products are added exactly, and only then scaled. A register holds two groups, one in each half.
#pragma once

#include "fold_x86.h"
#include "instruction_set.h"

namespace k3 {
namespace {

constexpr int kByteRows = 4;
constexpr int kOffset = 12;  // added to the doubled code values, since the multiply wants one operand unsigned

// Two groups of one row.
struct ByteGroups {
  int8_t even[32], odd[32];
  int16_t correction[16];  // for the offset
  float scales[8];
};

// [pair of groups][row of the tile]
void PackBytes(Format, const float* const* rows, int count, int64_t columns, void* tile) {
  const int64_t groups = columns / kGroup;
  for (int m = 0; m < count; ++m) {
    for (int64_t group = 0; group < groups; ++group) {
      ByteGroups& out = static_cast<ByteGroups*>(tile)[group / 2 * count + m];
      const int half = group % 2;
      if (half == 0) out = {};
      const float* __restrict values = rows[m] + group * kGroup;
      int32_t largest = 0, codes[kGroup] = {};  // compared as bits, so that a NaN wins
      for (int i = 0; i < kGroup; ++i) {
        const int32_t size = BitCast<int32_t>(values[i]) & 0x7fffffff;
        largest = size > largest ? size : largest;
      }
      const float peak = BitCast<float>(largest), inverse = 127 / peak;
      if (peak > 1e-30f && peak < __builtin_inff()) {
        for (int i = 0; i < kGroup; ++i) codes[i] = __builtin_rintf(values[i] * inverse);
      }
      for (int i = 0; i < 16; ++i) out.even[16 * half + i] = codes[2 * i], out.odd[16 * half + i] = codes[2 * i + 1];
      for (int i = 0; i < 8; ++i) {
        out.correction[8 * half + i] =
            -kOffset * (codes[4 * i] + codes[4 * i + 1] + codes[4 * i + 2] + codes[4 * i + 3]);
      }
      for (int i = 0; i < 4; ++i) out.scales[4 * half + i] = peak / (2 * 127);
    }
  }
}

K3_INLINE __m256i LoadBytes(const void* p) { return _mm256_loadu_si256(static_cast<const __m256i*>(p)); }

template <int kRows>
K3_INLINE void AddByteGroups(__m256i codes, uint16_t scale_bytes, const ByteGroups* x, __m256 (&sums)[kRows]) {
  const __m256i table =
      _mm256_broadcastsi128_si256(_mm_setr_epi8(12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0));
  const __m256i nibble = _mm256_set1_epi8(15);
  const __m256i even = _mm256_shuffle_epi8(table, codes & nibble);
  const __m256i odd = _mm256_shuffle_epi8(table, _mm256_srli_epi16(codes, 4) & nibble);
  // A scale byte is a float's exponent. Byte 255 gives an infinity here, which is as much of a warning as NaN.
  const __m256i exponents =
      _mm256_sllv_epi32(_mm256_set1_epi16(scale_bytes), _mm256_setr_epi32(23, 23, 23, 23, 15, 15, 15, 15));
  const __m256 scales = _mm256_castsi256_ps(exponents & _mm256_set1_epi32(0x7f800000));
  K3_UNROLL for (int m = 0; m < kRows; ++m) {
    const __m256i pairs = _mm256_add_epi16(_mm256_maddubs_epi16(even, LoadBytes(x[m].even)),
                                           _mm256_maddubs_epi16(odd, LoadBytes(x[m].odd)));
    const __m256i whole = _mm256_madd_epi16(_mm256_add_epi16(pairs, LoadBytes(x[m].correction)), _mm256_set1_epi16(1));
    sums[m] = _mm256_fmadd_ps(_mm256_cvtepi32_ps(whole), scales * _mm256_loadu_ps(x[m].scales), sums[m]);
  }
}

// As in product_kernel.h, the weight rows that are taken abreast each walk their own stretch of memory.
template <int kRows>
void StreamBytes(int rows, const Matrix& w, const ByteGroups* x, int64_t begin, int64_t end, float* y,
                 int64_t y_stride) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return StreamBytes<kRows - 1>(rows, w, x, begin, end, y, y_stride);
  }
  constexpr int kAbreast = 2;
  const int64_t groups = w.columns / kGroup, stretch = CeilDiv(end - begin, kAbreast);
  for (int64_t first = begin; first < begin + stretch; ++first) {
    const uint8_t *codes[kAbreast], *scales[kAbreast];
    __m256 sums[kAbreast][kRows] = {};
    K3_UNROLL for (int r = 0; r < kAbreast; ++r) {
      const int64_t row = Min(first + r * stretch, end - 1);
      codes[r] = w.codes + row * groups * 16, scales[r] = w.scales + row * groups;
    }
    for (int64_t pair = 0; pair < groups / 2; ++pair) {
      K3_UNROLL for (int r = 0; r < kAbreast; ++r) {
        uint16_t scale_bytes;
        __builtin_memcpy(&scale_bytes, scales[r] + 2 * pair, sizeof scale_bytes);
        __builtin_prefetch(codes[r] + 32 * pair + 2048);
        AddByteGroups<kRows>(LoadBytes(codes[r] + 32 * pair), scale_bytes, x + pair * kRows, sums[r]);
      }
    }
    K3_UNROLL for (int r = 0; r < kAbreast; ++r) {
      if (groups % 2) {
        const __m128i last = _mm_loadu_si128(reinterpret_cast<const __m128i*>(codes[r]) + groups - 1);
        AddByteGroups<kRows>(_mm256_broadcastsi128_si256(last), scales[r][groups - 1], x + groups / 2 * kRows, sums[r]);
      }
      const int64_t row = first + r * stretch;
      if (row < end) K3_UNROLL for (int m = 0; m < kRows; ++m) y[m * y_stride + row - begin] = Fold8(sums[r][m]);
    }
  }
}

// A tile has room for a pair for each group, which covers an odd number of groups.
void MultiplyBytes(const Matrix& w, const void* packed, int64_t rows, int64_t begin, int64_t end, float* y, float*) {
  const int64_t band_rows = rows > kByteRows ? kBandRows : end - begin;
  for (int64_t band = begin; band < end; band += band_rows) {
    for (int64_t m = 0; m < rows; m += kByteRows) {
      const ByteGroups* x = static_cast<const ByteGroups*>(packed) + m * (w.columns / kGroup);
      float* own = y + m * (end - begin) + band - begin;
      StreamBytes<kByteRows>(Min(kByteRows, rows - m), w, x, band, Min(band + band_rows, end), own, end - begin);
    }
  }
}

constexpr Method kByteMethod = {kByteRows, sizeof(ByteGroups), PackBytes, MultiplyBytes};

}  // namespace
}  // namespace k3
