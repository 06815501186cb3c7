// One instruction multiplies 32 pairs of bf16. On AMD's cores that is twice the rate of float32.
#include "pairs512.h"
#include "product_kernel.h"

namespace k3 {
namespace {

struct V : Pairs512 {
  static constexpr int kBlockGroups = 64;

  static K3_INLINE Vec Fma(Vec a, Vec b, Vec c) { return _mm512_dpbf16_ps(c, (__m512bh)a, (__m512bh)b); }

  static bool DecodesAgain(Format, int64_t rows) { return rows <= 24; }
};

}  // namespace

InstructionSet Avx512Bf16() {
  V::FillTable();
  InstructionSet set = Avx512();
  set.name = "avx512bf16";
  set.rounded[kBF16] = set.rounded[kInt8] = set.rounded[kMXFP4] = kVectorMethod<V>;
  return set;
}

}  // namespace k3
