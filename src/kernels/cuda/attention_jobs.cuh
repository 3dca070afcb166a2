/* How every form of attention divides its work, and what each piece may see. No inner loop is here.
 *
 * A strip is `height` consecutive tokens of a document, counted from the document's start, so that a token's bits do
 * not depend on what lies before or after its document. A job is one strip of one head: a block owns its rows and
 * walks over the other side, keys for queries or queries for keys. A small kernel lists the strips, longest walk
 * first, and a persistent grid takes jobs from a counter. Which block takes which job changes no bit. */
#pragma once

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/tile.cuh"
#include "kernels/operands/attention.h"

enum class Owner {
    QUERIES,
    KEYS,
    CACHED_QUERIES, /* of documents that have a slot and several tokens in the batch */
    DECODED_HEADS,  /* of those with one token: the rows are query heads, and a strip is one part of the keys */
};

struct Strip {
    int32_t document, index;
};

struct JobCounters {
    int32_t strips;
    uint32_t taken;
};

struct Schedule {
    Owner owner;
    int height;
    int heads;          /* jobs a strip */
    int heads_together; /* all strips of so many heads go before the next heads, whose operands would evict theirs */
    Strip *strips;
    JobCounters *counters;
};

/* A place is a token's number in its document. */
struct Job {
    int64_t token;  /* of row 0 */
    int64_t origin; /* the other side's row of place 0 */
    int rows;       /* 0: there is no job left */
    int head;       /* of q, or for Owner::KEYS of dk and dv */
    int kv_head;
    int place;      /* of row 0 */
    int begin, end; /* the places to walk over */
    int low, high;  /* row r sees those from low + r to high + r */
    int part;       /* for Owner::DECODED_HEADS; else -1 */
    int seat;       /* of the document in DecodedParts */
};

/* What decoding leaves to be merged. A part's softmax is over its own keys, with no sink. */
struct DecodedParts {
    int capacity;    /* parts a head */
    float *outputs;  /* [seats, capacity, heads, value_dim] */
    float *log_sums; /* [seats, capacity, heads] */
};

/* Queues the listing of strips. For Owner::KEYS, each head of op.dk gathers from an equal run of query heads. */
Schedule schedule_jobs(Launch *launch, const Attention &op, Owner owner, int height);

constexpr int NO_WINDOW = 1 << 30;
constexpr int MOST_DECODED_PARTS = 64, SHORTEST_DECODED_PART = 256, DECODED_PART_UNIT = 64;

__host__ __device__ inline int window_of(const Attention &op) {
    return op.window > 0 && op.window < NO_WINDOW ? op.window : NO_WINDOW;
}

/* Only one document has a slot, or a token, so the scarcer of the two numbers the documents that are decoded. */
__host__ __device__ inline int64_t decoded_seats(const Attention &op) {
    return min_i64(op.borders.tokens, op.key_cache.rows / op.cache_capacity);
}

__device__ __forceinline__ int seat_of(const Attention &op, const Document &document) {
    return op.borders.tokens * op.cache_capacity <= op.key_cache.rows ? document.start : document.slot;
}

inline int decoded_parts_capacity(const Attention &op) {
    const int64_t keys = min_i64(op.cache_capacity, window_of(op));
    return (int)min_i64(MOST_DECODED_PARTS, ceil_div(keys, SHORTEST_DECODED_PART));
}

/* The cut of a decoded token's keys. It depends on the token's own place alone. */
struct DecodedCut {
    int begin, span, parts;
};

__device__ __forceinline__ DecodedCut decoded_cut(const Attention &op, const Document &document) {
    constexpr int ROUND = MOST_DECODED_PARTS * DECODED_PART_UNIT;
    const int keys = min(document.past + 1, window_of(op));
    const int span = max(SHORTEST_DECODED_PART, (keys + ROUND - 1) / ROUND * DECODED_PART_UNIT);
    return {document.past + 1 - keys, span, (keys + span - 1) / span};
}

__device__ __forceinline__ Job decoding_job(const Attention &op, const Schedule &schedule, Strip strip, int head) {
    const Document document = op.borders.documents[strip.document];
    const DecodedCut cut = decoded_cut(op, document);
    const int group = op.heads / op.kv_heads, runs = schedule.heads / op.kv_heads;
    const int first_in_group = head % runs * schedule.height;
    Job job = {};
    job.token = document.start;
    job.origin = document.slot * op.cache_capacity;
    job.rows = min(schedule.height, group - first_in_group);
    job.kv_head = head / runs;
    job.head = job.kv_head * group + first_in_group;
    job.begin = cut.begin + strip.index * cut.span;
    job.end = min(job.begin + cut.span, document.past + 1);
    job.low = -NO_WINDOW;
    job.high = job.end;
    job.part = strip.index;
    job.seat = seat_of(op, document);
    return job;
}

/* The walk begins at a multiple of `step`. */
__device__ __forceinline__ Job job_of(const Attention &op, const Schedule &schedule, Strip strip, int head, int step) {
    if (schedule.owner == Owner::DECODED_HEADS) return decoding_job(op, schedule, strip, head);
    const Document document = op.borders.documents[strip.document];
    const bool cached = schedule.owner == Owner::CACHED_QUERIES;
    const int first = strip.index * schedule.height, past = cached ? document.past : 0, reach = window_of(op) - 1;
    Job job = {};
    job.token = document.start + first;
    job.origin = cached ? document.slot * op.cache_capacity : document.start;
    job.rows = min(schedule.height, document.length - first);
    job.head = head;
    job.kv_head = head / (schedule.heads / op.kv_heads);
    job.place = past + first;
    job.low = schedule.owner == Owner::KEYS ? job.place : job.place - reach;
    job.high = job.low + reach;
    job.begin = max(job.low, 0) / step * step;
    job.end = min(job.high + job.rows, past + document.length);
    job.part = -1;
    return job;
}

/* For one thread of the block. */
__device__ __forceinline__ Job take_job(const Attention &op, const Schedule &schedule, int step) {
    const uint32_t strips = schedule.counters->strips, ticket = atomicAdd(&schedule.counters->taken, 1U);
    if (ticket >= strips * schedule.heads) return {};
    const uint32_t first_head = ticket / (strips * schedule.heads_together) * schedule.heads_together;
    const uint32_t together = min(schedule.heads_together, schedule.heads - (int)first_head);
    const uint32_t rest = ticket - first_head * strips;
    return job_of(op, schedule, schedule.strips[rest / together], (int)(first_head + rest % together), step);
}

/* Fills `job`, which is in shared memory, and returns whether there was one. It begins and ends with a barrier. */
__device__ __forceinline__ bool next_job(Job &job, const Attention &op, const Schedule &schedule, int step) {
    __syncthreads();
    if (threadIdx.x == 0) job = take_job(op, schedule, step);
    __syncthreads();
    return job.rows > 0;
}

/* Some of a job's rows against some places of the other side. */
struct Patch {
    int row, rows;
    int place, places;
};

__device__ __forceinline__ bool sees(const Job &job, int row, int place) {
    return place >= job.low + row && place <= min(job.high + row, job.end - 1);
}

__device__ __forceinline__ bool sees_any(const Job &job, const Patch &patch) {
    return patch.row < job.rows && patch.place < min(job.high + patch.row + patch.rows, job.end) &&
           patch.place + patch.places > job.low + patch.row;
}

__device__ __forceinline__ bool sees_all(const Job &job, const Patch &patch) {
    return sees(job, patch.row + patch.rows - 1, patch.place) && sees(job, patch.row, patch.place + patch.places - 1);
}

/* One head of `m` at the job's rows. */
template <typename T>
__device__ __forceinline__ Region<T> owned_rows(const Job &job, const Matrix &m, int head, int width) {
    return region_of<T>(m, job.token, job.rows, (int64_t)head * width, width);
}

/* One head of `m` at the other side, from `place` to the end of the walk. */
template <typename T>
__device__ __forceinline__ Region<T> walked_rows(const Job &job, const Matrix &m, int head, int width, int place) {
    return region_of<T>(m, job.origin + place, job.end - place, (int64_t)head * width, width);
}

template <typename T>
__device__ __forceinline__ Region<T> forward_queries(const Attention &op, const Job &job) {
    Region<T> queries = owned_rows<T>(job, op.q, job.head, op.key_dim);
    if (job.part >= 0) queries.stride = op.key_dim;
    return queries;
}

__device__ __forceinline__ int64_t part_index(const Attention &op, const DecodedParts &parts, int seat, int part,
                                              int head) {
    return ((int64_t)seat * parts.capacity + part) * op.heads + head;
}

__device__ __forceinline__ Region<float> part_outputs(const Attention &op, const DecodedParts &parts, const Job &job) {
    float *first = parts.outputs + part_index(op, parts, job.seat, job.part, job.head) * op.value_dim;
    return {first, op.value_dim, job.rows, op.value_dim};
}

/* A row's softmax so far: the sum of exp(s - reference), and the largest s. */
struct RowSoftmax {
    float reference, sum, largest;
};

/* Below every score, yet finite, so that a row which has seen nothing makes no NaN. */
constexpr float LOWEST_REFERENCE = -1e30F;

/* Floats of one sign are ordered like their bits, so the result does not depend on the order of the calls. */
__device__ __forceinline__ void raise_to(float *largest, float x) {
    if (__float_as_int(x) >= 0) {
        atomicMax(reinterpret_cast<int *>(largest), __float_as_int(x));
    } else {
        atomicMin(reinterpret_cast<unsigned *>(largest), __float_as_uint(x));
    }
}

/* Adds the sink, and returns the factor of the row's weighted values. One `writer` a row records its statistics. */
__device__ __forceinline__ float finish_row(const Attention &op, const DecodedParts &parts, const Job &job, int row,
                                            const RowSoftmax &softmax, bool writer) {
    const float sink = op.sinks && job.part < 0 ? op.sinks[job.head] : -INFINITY;
    const float reference = fmaxf(softmax.reference, sink), shrink = expf(softmax.reference - reference);
    const float sum = softmax.sum * shrink + expf(sink - reference);
    if (writer && row < job.rows) {
        const float log_sum = reference + logf(sum);
        if (job.part >= 0) parts.log_sums[part_index(op, parts, job.seat, job.part, job.head + row)] = log_sum;
        if (op.log_sum) op.log_sum[job.head * op.borders.tokens + job.token + row] = log_sum;
        if (op.max_logit && op.is_real[job.token + row]) raise_to(op.max_logit + job.head, softmax.largest);
    }
    return shrink / sum;
}
