/* Files and directories that all ranks write together, on a file system that they share. Each appears whole or not at
 * all. Every rank makes the same calls, and all get the same result. */
#pragma once

#include "base/worker.h"
#include "comm/exchange.h"
#include "formats/safetensors.h"

/* Has rank 0 alone evaluate `action`, which yields whether it succeeded. */
#define on_first_rank(mesh, action, err) host_agree(mesh_group(mesh, AXES_ALL), (mesh)->rank > 0 || (action), err)

typedef bool (*DirectoryFill)(void *context, const char *directory, Error *err);

/* As output_directory_open, with `fill` called in between on every rank. */
bool shared_directory_write(Mesh *mesh, const char *path, DirectoryFill fill, void *context, Error *err);

/* The same with checksums (checksums.h), and with the tensors that `fill` writes copied to `worker`, which must be idle
 * when `arena` is freed. Once the workers of all ranks are idle, all join, unless there is only one. Then rank 0 seals
 * the directory, on any thread, which gives it its name. */
typedef struct SharedDirectory SharedDirectory;
SharedDirectory *shared_directory_start(Arena *arena, Mesh *mesh, const char *path, Worker *worker, DirectoryFill fill,
                                        void *context, Error *err);
bool shared_directory_join(SharedDirectory *directory, Error *err);
bool shared_directory_seal(SharedDirectory *directory, Error *err);

typedef struct SharedTensors SharedTensors;

/* Starts a safetensors file. The tensors that have `data` are written at once. */
SharedTensors *shared_tensors_open(Arena *arena, Mesh *mesh, const char *path, const TensorSet *set, Error *err);

/* Writes bytes of one tensor, from any rank; each byte once. A failure is reported by the commit. */
void shared_tensors_put(SharedTensors *file, int64_t tensor, size_t offset, const void *data, size_t bytes);

/* `ok` is whether this rank has done its part; if not, `err` says why. */
bool shared_tensors_commit(SharedTensors *file, bool ok, Error *err);

/* Fills `data` with the bytes of tensor `index`. */
typedef bool (*TensorProducer)(void *context, int64_t index, void *data, Error *err);

/* Writes a whole file, holding one tensor at a time. Every rank calls `produce` for those with no `data`. */
bool shared_tensors_write(Mesh *mesh, const char *path, const TensorSet *set, TensorProducer produce, void *context,
                          Error *err);
