#include "kernels/reference/reference.h"

double reference_dropout_factor(const DropoutSite *site, int64_t token, int64_t head, int64_t column) {
    if (site->rate == 0) return 1;
    const bool kept = random_keep(dropout_row_key(site, token, head), (uint32_t)column, site->rate);
    return kept ? 1 / (1 - (double)site->rate) : 0;
}

void reference_dropout(Launch *launch, const Dropout *d) {
    if (launch->measuring) return;
    for (int64_t t = 0; t < d->x.rows; t++) {
        for (int64_t j = 0; j < d->x.cols; j++) {
            const double factor = reference_dropout_factor(&d->site, t, 0, j);
            put(d->y, t, j, factor == 0 ? 0 : factor * get(d->x, t, j));
        }
    }
}
