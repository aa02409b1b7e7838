// The one translation unit, for nvcc and for HIP's clang.
#include "concat_k.cuh"
#include "gather_kv.cuh"
#include "indexer.cuh"
#include "norm_quant.cuh"
#include "rope_store.cuh"

#ifndef __HIP__
#include "prologue.cuh"
#endif

// setup.py names what it compiles for, joined by colons.
#define MLAFUSE_QUOTE(text) #text
#define MLAFUSE_TEXT(macro) MLAFUSE_QUOTE(macro)

MLAFUSE_EXPORT const char* mlafuse_architectures() { return MLAFUSE_TEXT(MLAFUSE_ARCHITECTURES); }
MLAFUSE_EXPORT int mlafuse_has_mma() { return mlafuse::kHasMma; }
