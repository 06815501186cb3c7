#include "avx2_bytes.h"
#include "byte_table.h"
#include "fold_x86.h"
#include "rounding_kernels.h"
#include "row_kernels.h"

namespace k3 {
namespace {

struct V {
  using Vec = __m256;
  static constexpr int kSteps = 2, kWidth = 8, kTileHeight = 3, kTileWidth = 4;
  static constexpr int kBlockGroups = 16, kBatchRows = 66;

  static K3_INLINE Vec Zero() { return _mm256_setzero_ps(); }
  static K3_INLINE Vec Broadcast(float x) { return _mm256_set1_ps(x); }
  static K3_INLINE Vec Load(const void* p) { return _mm256_loadu_ps(static_cast<const float*>(p)); }
  static K3_INLINE void Store(float* p, Vec v) { _mm256_storeu_ps(p, v); }
  static K3_INLINE Vec Fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
  static K3_INLINE float Fold(const Vec (&v)[2]) { return Fold8(_mm256_add_ps(v[0], v[1])); }

  static bool DecodesAgain(Format, int64_t) { return false; }

  static void FillTable() { FillByteTable(); }

  static K3_INLINE __m128i Bytes(const uint8_t* p) { return _mm_loadl_epi64(reinterpret_cast<const __m128i*>(p)); }

  static K3_INLINE __m256i InBothHalves(const uint8_t* p) {
    return _mm256_broadcastsi128_si256(_mm_loadu_si128(reinterpret_cast<const __m128i*>(p)));
  }

  static K3_INLINE void Widen(__m256i pairs, Vec& even, Vec& odd) {
    even = _mm256_castsi256_ps(_mm256_slli_epi32(pairs, 16));
    odd = _mm256_castsi256_ps(_mm256_and_si256(pairs, _mm256_set1_epi32(0xffff0000)));
  }

  template <Format F>
  static K3_INLINE void Decode(const uint8_t* codes, int scale, Vec (&w)[2][2]) {
    if constexpr (F == kMXFP4) {
      // AMD's cores shuffle bytes within a register's halves much faster than floats across them.
      // A byte to a word, in the order that the unpacking below, which stays within each half, puts right.
      const __m256i order = _mm256_setr_epi8(0, -1, 1, -1, 2, -1, 3, -1, 8, -1, 9, -1, 10, -1, 11, -1,
                                             4, -1, 5, -1, 6, -1, 7, -1, 12, -1, 13, -1, 14, -1, 15, -1);
      const __m256i words = _mm256_shuffle_epi8(InBothHalves(codes), order);
      const __m256i spread = _mm256_or_si256(words, _mm256_slli_epi16(words, 4));
      const __m256i nibbles = _mm256_and_si256(spread, _mm256_set1_epi8(15));
      const __m256i low = _mm256_shuffle_epi8(InBothHalves(table[0][scale]), nibbles);
      const __m256i high = _mm256_shuffle_epi8(InBothHalves(table[1][scale]), nibbles);
      Widen(_mm256_unpacklo_epi8(low, high), w[0][0], w[1][0]);
      Widen(_mm256_unpackhi_epi8(low, high), w[0][1], w[1][1]);
      return;
    }
    K3_UNROLL for (int p = 0; p < 2; ++p) {
      if constexpr (F == kF32) {
        w[0][p] = Load(codes + 32 * p);
        w[1][p] = Load(codes + 32 * p + 64);
      } else if constexpr (F == kBF16) {
        Widen(_mm256_castps_si256(Load(codes + 32 * p)), w[0][p], w[1][p]);
      } else if constexpr (F == kInt8) {
        w[0][p] = _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(Bytes(codes + 8 * p)));
        w[1][p] = _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(Bytes(codes + 8 * p + 16)));
      }
    }
  }
};

}  // namespace

InstructionSet Avx2() {
  InstructionSet set = WithRounding<V>(Describe<V>("avx2"));
  set.rounded[kMXFP4] = kByteMethod;
  return set;
}

}  // namespace k3
