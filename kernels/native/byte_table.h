// MXFP4 values for instruction sets that look them up by byte shuffles. Each includer has a table of its own.
#pragma once

#include <cstring>

#include "instruction_set.h"

namespace k3 {
namespace {

// [byte][scale][code]: the low and the high byte of a weight as a bfloat16, in which it is exact.
alignas(32) uint8_t table[2][256][16];

void FillByteTable() {
  for (int scale = 0; scale < 256; ++scale) {
    for (int code = 0; code < 16; ++code) {
      const float value = DecodeMXFP4(code, scale);
      uint32_t bits;
      memcpy(&bits, &value, sizeof bits);
      table[0][scale][code] = bits >> 16 & 0xff;
      table[1][scale][code] = bits >> 24;
    }
  }
}

}  // namespace
}  // namespace k3
