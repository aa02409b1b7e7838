// The C boundary. Python checks every argument, then sends a Stream and one parameter struct, which
// the fusion's launch.py declares by the same names. The entry mlafuse_NAME calls mlafuse::NAME,
// and returns null or an error message.
#pragma once

#include <cstring>

#include "platform.cuh"

#define MLAFUSE_ENTRY(name, Params)                                                    \
  MLAFUSE_EXPORT const char* mlafuse_##name(const char* bytes, int size) {             \
    mlafuse::Stream stream;                                                            \
    mlafuse::Params params;                                                            \
    if (size != int(sizeof stream + sizeof params)) return "built from other sources"; \
    memcpy(&stream, bytes, sizeof stream);                                             \
    memcpy(&params, bytes + sizeof stream, sizeof params);                             \
    return mlafuse::name(params, stream);                                              \
  }
