// The C boundary. ops/native.py packs a Queue and one parameter struct, field for field, after
// checking every argument. An entry returns null, or a message.
#pragma once

#include <cstring>

#include "platform.cuh"

#define MLAFUSE_ENTRY(name, Params, run)                                              \
  MLAFUSE_EXPORT const char* mlafuse_##name(const char* bytes, int size) {            \
    mlafuse::Queue queue;                                                             \
    Params params;                                                                    \
    if (size != int(sizeof queue + sizeof params)) return "built from other sources"; \
    memcpy(&queue, bytes, sizeof queue);                                              \
    memcpy(&params, bytes + sizeof queue, sizeof params);                             \
    return run(params, queue);                                                        \
  }
