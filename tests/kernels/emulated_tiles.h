// AMX's tile instructions in plain C++, so that amx.cc can be tested on any CPU with AVX-512. Included before it.
#pragma once

#include <immintrin.h>

#include <cstdint>
#include <cstring>

struct Tile {
  alignas(64) uint16_t halves[16][32];
};
static thread_local Tile emulated_tiles[8];

static inline void LoadTile(int tile, const void* from, int stride) {
  for (int row = 0; row < 16; ++row) memcpy(emulated_tiles[tile].halves[row], (const char*)from + row * stride, 64);
}

static inline void StoreTile(int tile, void* to, int stride) {
  for (int row = 0; row < 16; ++row) memcpy((char*)to + row * stride, emulated_tiles[tile].halves[row], 64);
}

static inline void MultiplyTiles(int sums, int left, int right) {
  for (int row = 0; row < 16; ++row) {
    __m512 sum = _mm512_load_ps(emulated_tiles[sums].halves[row]);
    for (int k = 0; k < 32; ++k) {
      const __m512i pairs = _mm512_load_si512(emulated_tiles[right].halves[k / 2]);
      const __m512i values =
          k % 2 ? _mm512_and_si512(pairs, _mm512_set1_epi32(0xffff0000)) : _mm512_slli_epi32(pairs, 16);
      const __m512i factor = _mm512_set1_epi32(uint32_t{emulated_tiles[left].halves[row][k]} << 16);
      sum = _mm512_fmadd_ps(_mm512_castsi512_ps(factor), _mm512_castsi512_ps(values), sum);
    }
    _mm512_store_ps(emulated_tiles[sums].halves[row], sum);
  }
}

#undef _tile_loadd
#undef _tile_stream_loadd
#undef _tile_stored
#undef _tile_zero
#undef _tile_dpbf16ps
#define _tile_loadconfig(shapes)
#define _tile_release()
#define _tile_loadd LoadTile
#define _tile_stream_loadd LoadTile
#define _tile_stored StoreTile
#define _tile_zero(tile) emulated_tiles[tile] = {}
#define _tile_dpbf16ps MultiplyTiles
