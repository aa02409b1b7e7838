// The entries that describe the library. Each fusion is a translation unit of its own.
#include "platform.cuh"

// setup.py names what it compiles for, joined by colons.
#define MLAFUSE_QUOTE(text) #text
#define MLAFUSE_TEXT(macro) MLAFUSE_QUOTE(macro)

MLAFUSE_EXPORT const char* mlafuse_architectures() { return MLAFUSE_TEXT(MLAFUSE_ARCHITECTURES); }
MLAFUSE_EXPORT int mlafuse_has_mma() { return mlafuse::kHasMma; }
