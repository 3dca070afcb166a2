/* What torch.save writes: a ZIP archive of a pickle, and of the storages that its tensors are views of. */
#pragma once

#include "formats/blocks.h"
#include "formats/pickle.h"
#include "formats/pickle_write.h"
#include "formats/zip.h"

typedef struct TorchArchive {
    const Pickle *root;
    ZipMembers members;
    const char *folder; /* of the members, with its slash */
} TorchArchive;

/* The archive, and the tensors in it, point into `bytes`. */
bool torch_read(Arena *arena, Bytes bytes, TorchArchive *archive, Error *err);
bool torch_read_file(Arena *arena, const char *path, TorchArchive *archive, Error *err);

typedef struct TorchTensor {
    const char *type; /* as a StoredTensor's */
    int rank;
    StoredBlock block; /* at offsets of zero */
} TorchTensor;

/* Refuses, by its name, whatever `value` is if it is not a plain tensor. */
bool torch_tensor(const TorchArchive *archive, const Pickle *value, TorchTensor *tensor, Error *err);

/* A number, or the first element of a tensor. */
bool torch_number(const TorchArchive *archive, const Pickle *value, double *number);

/* Between a StoredTensor's type and the name of a torch dtype, such as "torch.bfloat16". NULL if there is none. */
const char *torch_stored_type(const char *dtype);
void torch_pickle_dtype(Pickler *p, const char *type);

/* Each writes an archive at the stream's position, and returns its size. The stream keeps any error. */
int64_t torch_write_value(FILE *stream, Bytes pickle);
int64_t torch_write_tensor(FILE *stream, const StoredTensor *tensor);
