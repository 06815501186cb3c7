// Which instruction sets this CPU has.
#include <cmath>
#include <vector>

#include "instruction_set.h"

#if defined(K3_AMX)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace k3 {
namespace {

#if defined(K3_AMX)
// Linux lets a process use the tiles only once it has asked.
bool CanUseAmx() {
  constexpr unsigned kBf16AndTiles = 1 << 22 | 1 << 24;
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  unsigned a, b, c, d;
  if (!__get_cpuid_count(7, 0, &a, &b, &c, &d) || (d & kBf16AndTiles) != kBf16AndTiles) return false;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}
#endif

std::vector<InstructionSet> FindSets() {
  std::vector<InstructionSet> sets;
#if defined(K3_AMX)
  if (__builtin_cpu_supports("avx512bw") && CanUseAmx()) sets.push_back(Amx());
#endif
#if defined(K3_AVX512_BF16)
  if (__builtin_cpu_supports("avx512bf16")) sets.push_back(Avx512Bf16());
#endif
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512f")) sets.push_back(Avx512());
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) sets.push_back(Avx2());
#elif defined(__aarch64__)
  sets.push_back(Neon());
#endif
  return sets;
}

}  // namespace

const InstructionSet* Supported(int index) {
  static const std::vector<InstructionSet> sets = FindSets();
  return index >= 0 && index < static_cast<int>(sets.size()) ? &sets[index] : nullptr;
}

const char* NameOf(const InstructionSet& isa) { return isa.name; }

int64_t CodeBytes(const Matrix& w) { return w.rows * w.columns * GroupBytes(w.format) / kGroup; }

int64_t ScaleBytes(const Matrix& w) {
  return w.format == kInt8 ? w.rows * 4 : w.format == kMXFP4 ? w.rows * (w.columns / kGroup) : 0;
}

float DecodeMXFP4(int code, int scale) {
  constexpr float kMagnitudes[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
  if (scale == 255) return NAN;
  return std::ldexp(code & 8 ? -kMagnitudes[code & 7] : kMagnitudes[code & 7], scale - 127);
}

}  // namespace k3
