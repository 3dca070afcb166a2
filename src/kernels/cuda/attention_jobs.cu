/* Lists the strips of a batch, longest walk first, by a counting sort in one block. It takes a few microseconds. */
#include "kernels/cuda/attention_jobs.cuh"

constexpr int SORT_BUCKETS = 256; /* and threads */

/* Calls visit(strip, count) for the strips that begin in the chunk. The `count` from `strip` on walk equally far. */
template <typename Visit>
static __device__ void visit_strips(const Attention &op, const Schedule &schedule, const Chunk &chunk, Visit visit) {
    const Document document = op.borders.documents[chunk.document];
    if (schedule.owner == Owner::DECODED_HEADS) {
        if (document.slot >= 0 && document.length == 1) visit({chunk.document, 0}, decoded_cut(op, document).parts);
        return;
    }
    if (schedule.owner == Owner::CACHED_QUERIES && (document.slot < 0 || document.length == 1)) return;
    const int first = (chunk.offset + schedule.height - 1) / schedule.height;
    for (int index = first; index * schedule.height < chunk.offset + chunk.length; index++) {
        visit({chunk.document, index}, 1);
    }
}

static __global__ void list_strips_kernel(Attention op, Schedule schedule, int bucket_span) {
    __shared__ int counts[SORT_BUCKETS], next[SORT_BUCKETS];
    const int chunks = op.borders.counts->chunks, own = (int)threadIdx.x;
    const auto bucket_of = [&](Strip strip) {
        const Job job = job_of(op, schedule, strip, 0, 1);
        return max(0, SORT_BUCKETS - 1 - (job.end - job.begin) / bucket_span);
    };
    counts[own] = 0;
    __syncthreads();
    for (int c = own; c < chunks; c += SORT_BUCKETS) {
        visit_strips(op, schedule, op.borders.chunks[c],
                     [&](Strip strip, int count) { atomicAdd(&counts[bucket_of(strip)], count); });
    }
    __syncthreads();

    int before = 0;
    for (int bucket = 0; bucket < own; bucket++) before += counts[bucket];
    next[own] = before;
    if (own == SORT_BUCKETS - 1) *schedule.counters = {before + counts[own], 0};
    __syncthreads();
    for (int c = own; c < chunks; c += SORT_BUCKETS) {
        visit_strips(op, schedule, op.borders.chunks[c], [&](Strip strip, int count) {
            Strip *listed = schedule.strips + atomicAdd(&next[bucket_of(strip)], count);
            for (int i = 0; i < count; i++) listed[i] = {strip.document, strip.index + i};
        });
    }
}

static int jobs_a_strip(const Attention &op, Owner owner, int height) {
    if (owner == Owner::KEYS) return (int)(op.dk.cols / op.key_dim);
    if (owner == Owner::DECODED_HEADS) return op.kv_heads * (int)ceil_div(op.heads / op.kv_heads, height);
    return op.heads;
}

Schedule schedule_jobs(Launch *launch, const Attention &op, Owner owner, int height) {
    constexpr int BALANCING_JOBS = 4; /* a multiprocessor, among the heads that go together */
    const bool decoding = owner == Owner::DECODED_HEADS, cached = decoding || owner == Owner::CACHED_QUERIES;
    const int64_t capacity = decoding ? decoded_seats(op) * decoded_parts_capacity(op) : op.borders.tokens;
    Schedule schedule = {owner, height, jobs_a_strip(op, owner, height)};
    REQUIRE(capacity * schedule.heads <= INT32_MAX);

    const int64_t wanted = BALANCING_JOBS * cuda_device(launch)->multiprocessors;
    const int64_t together = ceil_div(wanted, ceil_div(op.borders.tokens, height));
    schedule.heads_together = (int)min_i64(schedule.heads, round_up(together, schedule.heads / op.kv_heads));
    schedule.strips = scratch_array<Strip>(launch, capacity);
    schedule.counters = scratch_array<JobCounters>(launch, 1);

    const int64_t longest = min_i64(cached ? op.cache_capacity : op.borders.longest, window_of(op) + height);
    launch_kernel(launch, list_strips_kernel, 1, SORT_BUCKETS, 0, op, schedule, (int)ceil_div(longest, SORT_BUCKETS));
    return schedule;
}
