#include "kernels/reference/reference.h"

void reference_cache_store(Launch *launch, const Attention *a) {
    if (launch->measuring) return;
    for (int64_t t = 0; t < a->borders.tokens; t++) {
        const Document *document = &a->borders.documents[a->borders.document_of[t]];
        if (document->slot < 0) continue;
        const int64_t place = document->past + t - document->start, row = document->slot * a->cache_capacity + place;
        REQUIRE(place < a->cache_capacity);
        for (int64_t j = 0; j < a->k.cols; j++) put(a->key_cache, row, j, get(a->k, t, j));
        for (int64_t j = 0; j < a->v.cols; j++) put(a->value_cache, row, j, get(a->v, t, j));
    }
}

void reference_cache_attention(Launch *launch, const Attention *a) {
    if (launch->measuring) return;
    Attention cached = *a;
    cached.k = a->key_cache;
    cached.v = a->value_cache;
    cached.dropout.rate = 0;
#pragma omp parallel for schedule(dynamic) num_threads(launch->device->threads)
    for (int64_t t = 0; t < a->borders.tokens; t++) {
        const Document *document = &a->borders.documents[a->borders.document_of[t]];
        if (document->slot < 0) {
            for (int64_t j = 0; j < a->o.cols; j++) put(a->o, t, j, 0);
            continue;
        }
        const int64_t place = document->past + t - document->start;
        for (int head = 0; head < a->heads; head++) {
            const Query query = reference_query(a, t, head, place, document->slot * a->cache_capacity);
            reference_attend(&cached, &query);
        }
    }
}
